"""Chooses a model's layouts by timing its heaviest kernels in both."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from measure.timing import seconds_for
from model_graph.grouping import Group
from model_graph.layouts import TUNED_CREDIT, Change, choose_channels_last, free_images
from model_graph.model import ModelGraph
from model_graph.nodes import Value
from tilewright_runtime.cpu.loader import Caller, Executable
from tuner.models.building import Compiled, KernelBuilder

_ROUNDS = 5


def channels_last_values(
    graph: ModelGraph, groups: Sequence[Group], builder: KernelBuilder
) -> set[Value]:
    """Gives the values that are to lie in memory with their channels last."""
    images = free_images(groups, graph.network.nodes, graph.outputs.values())
    return choose_channels_last(groups, images, partial(_gain_s, builder))


def _gain_s(builder: KernelBuilder, changes: list[Change]) -> float:
    builder.look_up([workload for change in changes for workload in (change.before, change.after)])
    total_s = 0.0
    for change in changes:
        before_s, after_s = _latencies_s(builder.look_up([change.before, change.after]))
        total_s += change.count * (before_s - after_s)
    return total_s


def _latencies_s(kernels: Sequence[Compiled]) -> list[float]:
    """Gives each kernel's median time over a few alternating rounds, after one round to warm up."""
    calls = list(map(_call_on_ones, kernels))
    _, *rounds = ([seconds_for(call) for call in calls] for _ in range(1 + _ROUNDS))
    return [
        statistics.median(own) * (TUNED_CREDIT if kernel.answer.match == "exact" else 1)
        for kernel, own in zip(kernels, zip(*rounds, strict=True), strict=True)
    ]


def _call_on_ones(kernel: Compiled) -> Callable[[], object]:
    program = kernel.answer.task.workload.program
    ones = {t.name: np.ones(t.shape, t.array_dtype) for t in program.inputs + program.outputs}
    caller = Caller(
        Executable(program, kernel.binary), {t.name: ones[t.name] for t in program.inputs}, ()
    )
    return partial(caller.call, caller.new_frame(), *(ones[t.name] for t in program.outputs))
