"""Builds small networks by hand, and links them with the space's first schedules."""

import functools
import operator

import numpy as np

from codegen.binary import build
from model_graph.builder import Network
from model_graph.grouping import Group, group_nodes
from model_graph.image_layout import CHANNELS_LAST
from model_graph.model import ModelGraph
from model_graph.nodes import Value
from model_graph.writing import write_group
from tensor_ir.ops.formulas import function
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tuner.answer import Answer
from tuner.models.layers import Layer
from tuner.models.linking import link
from tuner.spaces import space_for

_compiled = {}  # the schedule and binary of each task, since many tests use the same few


def random_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layer_for(workload, inputs, outputs, target, channels_last=()):
    task = Task(workload, target)
    if task.key not in _compiled:
        schedule = space_for(workload.program, target).seeds()[0]
        _compiled[task.key] = schedule, build(task.plan(schedule))
    schedule, binary = _compiled[task.key]
    answer = Answer(task, schedule, "predicted")
    return Layer(
        answer, binary, list(inputs), list(outputs), dict.fromkeys(channels_last, CHANNELS_LAST)
    )


class Draft:
    """A network with its inputs and weights, which a test adds to and then links."""

    def __init__(self, threads=2):
        self.network, self.inputs, self.arrays = Network(), {}, {}
        self.target = host_target().with_threads(threads)

    def input(self, name, *shape, dtype="float32"):
        self.inputs[name] = Value(name, shape, dtype)
        return self.inputs[name]

    def weight(self, *shape):
        value = Value(f"w{len(self.arrays)}", shape, "float32", is_constant=True)
        self.arrays[value] = random_array(*shape, seed=100 + len(self.arrays)) / 4
        return value

    def dense(self, x, weight):
        return self.network.map(function("relu"), self.network.matmul(x, weight))

    def add(self, a, b):
        return self.network.map(operator.add, a, b)

    def graph(self, **outputs):
        self.network.outputs = list(outputs.values())
        return ModelGraph("draft", self.network, self.inputs, outputs, self.arrays.__getitem__)

    def layer(self, group, name, channels_last=()):
        fused = write_group(group, name, dict.fromkeys(channels_last, CHANNELS_LAST))
        return layer_for(fused.workload, fused.inputs, fused.outputs, self.target, channels_last)

    def layer_of(self, value, channels_last=()):
        """Gives a layer that computes just this value's node."""
        return self.layer(Group([value.producer], [value]), "single", channels_last)

    def layers(self):
        groups = group_nodes(self.network)
        return [self.layer(group, f"layer{n}") for n, group in enumerate(groups)]

    def link(self, roofline=None, **outputs):
        return link(self.graph(**outputs), self.layers(), self.target, roofline)


@functools.cache
def residual_model(threads=2, roofline=None):
    """Gives a model of four dense layers with a skip, and NumPy's form of each layer's result."""
    draft = Draft(threads)
    x, weights = draft.input("x", 64, 96), [draft.weight(96, 96) for _ in range(4)]
    first = draft.dense(x, weights[0])
    third = draft.dense(draft.dense(first, weights[1]), weights[2])
    y = draft.add(draft.network.matmul(third, weights[3]), first)

    def expected(x):
        results = [x.astype(float)]
        for weight in weights[:3]:
            results.append(np.maximum(results[-1] @ draft.arrays[weight], 0))
        return [*results[1:], results[3] @ draft.arrays[weights[3]] + results[1]]

    return draft.link(roofline, y=y), expected


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
