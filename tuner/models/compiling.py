"""The passes that lead from an ONNX file to a checked `Model`."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from model_graph.grouping import Group, group_nodes
from model_graph.layouts import usual_channels_last
from model_graph.model import ModelGraph
from model_graph.nodes import Value
from model_graph.onnx.reading import read_model
from model_graph.origins import layer_name
from model_graph.writing import Fused, check_precision, write_group
from tensor_ir.entries import Entry, merged
from tensor_ir.errors import WorkloadError
from tensor_ir.task import Task
from tilewright_runtime.model import Model
from tuner.models.building import Compiled, KernelBuilder
from tuner.models.checking import check_model
from tuner.models.choosing import fastest_in_model
from tuner.models.layers import Layer
from tuner.models.linking import link

_CHOOSING_SHARE = 0.12  # of the budget, for trying the tuned kernels inside the model
_LARGE_FILE_BYTES = (
    2**22
)  # a model this large has enough kernels to start the children before it is read
_KERNELS_OF_A_LARGE_FILE = 12


class Tuning(NamedTuple):
    """How long a model's workloads are to be tuned, and the function that does so for some seconds."""

    seconds: float
    run: Callable[[Sequence[Entry], float], None]


def compile_file(
    path: Path,
    dimensions: Mapping[str, int],
    builder: KernelBuilder,
    tuning: Tuning | None,
    report: Callable[[str], object],
) -> Model:
    """Compiles and checks the model in an ONNX file. `report` is told of each step, in a line."""
    if path.is_file() and path.stat().st_size > _LARGE_FILE_BYTES:
        builder.start_children(_KERNELS_OF_A_LARGE_FILE)
    graph = read_model(path, dimensions)
    groups = group_nodes(graph.network)
    channels_last = usual_channels_last(graph, groups)
    fused = _written(groups, channels_last)
    report(f"Read {graph.name}: {len(fused)} layer(s)")

    kernels = builder.look_up([layer.workload for layer in fused])
    report(f"Compiled {len({kernel.binary for kernel in kernels})} kernel(s) for {builder.target}")

    layers_of = partial(_layers, fused, channels_last)
    linked = partial(_linked, graph, builder, layers_of)
    if tuning and fused:
        deadline = time.monotonic() + tuning.seconds
        builder.stop_children()
        entries = merged(Entry(layer.workload) for layer in fused)
        tuning.run(entries, (1 - _CHOOSING_SHARE) * tuning.seconds)
        kernels, speedup = fastest_in_model(kernels, builder, linked, deadline)
        report(f"Tuned: the whole model is {speedup:.2f} times as fast as before")
    builder.stop_children()

    model = linked(kernels)
    error = check_model(path, dimensions, graph, layers_of(kernels), model)
    report(f"Checked: the largest error is {error:.1e} of the largest output")
    return model


def _written(groups: Sequence[Group], channels_last: set[Value]) -> list[Fused]:
    """Writes each group as a workload, or raises WorkloadError with the name of the one that cannot be."""
    fused = []
    for group in groups:
        try:
            fused.append(write_group(group, layer_name(group), channels_last))
            check_precision(fused[-1])
        except WorkloadError as error:
            raise WorkloadError(f"layer {layer_name(group)} cannot be compiled: {error}") from None
    return fused


def _layers(
    fused: Sequence[Fused], channels_last: set[Value], kernels: Sequence[Compiled]
) -> list[Layer]:
    """Puts each kernel at its place. It may have been found for an equal workload with other names."""
    layers = []
    for (workload, inputs, outputs, _), (answer, binary) in zip(fused, kernels, strict=True):
        own = replace(answer, task=Task(workload, answer.task.target))
        last = frozenset(channels_last.intersection(inputs + outputs))
        layers.append(Layer(own, binary, inputs, outputs, last))
    return layers


def _linked(
    graph: ModelGraph,
    builder: KernelBuilder,
    layers_of: Callable[[Sequence[Compiled]], list[Layer]],
    kernels: Sequence[Compiled],
) -> Model:
    roofline = builder.results.roofline(builder.target) if builder.results else None
    return link(graph, layers_of(kernels), builder.target, roofline)
