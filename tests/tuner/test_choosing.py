"""A tuned kernel is kept only if it is faster inside the whole model. The models here are made up."""

import math
from types import SimpleNamespace

import pytest

from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tests.building import matmul
from tuner.answer import Answer
from tuner.models.building import Compiled
from tuner.models.choosing import fastest_in_model
from tuner.spaces import space_for


class Layer:
    """A workload with a predicted schedule, the winner of its tuning, and that one's runner-up."""

    def __init__(self, size):
        self.task = Task.parse(matmul(size, size, size), "cpu:avx2")
        space = space_for(self.task.workload.program, self.task.target)
        self.predicted, single = space.seeds()
        self.winner, self.second = single, space.usual.plain()
        self.trials = [Trial(self.winner, Status.OK, 1.0), Trial(self.second, Status.OK, 1.1)]


def chosen(layers, times_in_model, deadline=math.inf):
    """`times_in_model` has each layer's seconds with its three schedules."""
    of = {layer.task.key: layer for layer in layers}
    seconds = {
        (layer.task.key, schedule): time_s
        for layer, times in zip(layers, times_in_model, strict=True)
        for schedule, time_s in zip(
            (layer.predicted, layer.winner, layer.second), times, strict=True
        )
    }

    def link(kernels):
        rows = [
            SimpleNamespace(latency_s=seconds[k.answer.task.key, k.answer.schedule])
            for k in kernels
        ]
        profile = SimpleNamespace(layers=rows)
        return SimpleNamespace(inputs=(), run=lambda feed: [], profile=lambda feed, runs: profile)

    builder = SimpleNamespace(
        results=SimpleNamespace(trials=lambda task: of[task.key].trials),
        tuned=lambda _: [Answer(layer.task, layer.winner, "exact", 1.0) for layer in layers],
        compile=lambda answers: [Compiled(answer, None) for answer in answers],
    )
    start = [Compiled(Answer(layer.task, layer.predicted, "predicted"), None) for layer in layers]
    kernels, speedup = fastest_in_model(start, builder, link, deadline)
    return [kernel.answer.schedule for kernel in kernels], speedup


def test_each_layer_gets_what_is_fastest_inside_the_model():
    a, b, c = Layer(32), Layer(48), Layer(64)
    schedules, speedup = chosen([a, b, c], [(4, 2, 3), (2, 3, 1.99), (4, 3, 1)])
    assert schedules == [a.winner, b.predicted, c.second]
    assert speedup == pytest.approx(10 / 5)


def test_the_winners_are_tried_even_after_the_deadline():
    layer = Layer(32)
    assert chosen([layer], [(4, 2, 1)], deadline=0) == ([layer.winner], 2)
