"""The passes that lead from a model's graph to a `Model`."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from model_graph.model import ModelGraph
from tensor_ir.entries import Entry, merged
from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tensor_ir.workload import Workload
from tilewright_runtime.model import Model
from tuner.backends import backend_for
from tuner.models.blueprint import Blueprint
from tuner.models.building import Compiled, KernelBuilder
from tuner.models.choosing import fastest_in_model
from tuner.models.layering import Layering
from tuner.models.layers import Layer
from tuner.models.linking import blueprint, link
from tuner.models.ranged_tuning import RangedTuning
from tuner.models.regrouping import Regrouping
from tuner.models.searching import ModelSearch

_CHOOSING_SHARE = 0.12  # of the budget, for trying the tuned kernels inside the model


class Tuning(NamedTuple):
    """How long a model's workloads are to be tuned, and the function that does so for some seconds."""

    seconds: float
    run: Callable[[Sequence[Entry], float], None]
    # Whether `run` does no more than tune these layers into the builder's database. A search inside
    # the model then takes its place, where the backend can do one.
    is_replaceable: bool = False


def compile_graph(
    graph: ModelGraph,
    builder: KernelBuilder,
    tuning: Tuning | None,
    report: Callable[[str], object],
    precision: str = "float32",
) -> tuple[Model, list[Layer]]:
    """Compiles a graph into a model, and gives that with its layers. Checking it is the caller's job."""
    layers = compile_layers(graph, builder, tuning, report, precision)
    return link(graph, layers, builder.target, _roofline(builder)), layers


def _roofline(builder: KernelBuilder) -> Roofline | None:
    """Gives the target's roofline as it is now, since tuning may measure it."""
    return builder.results.roofline(builder.target) if builder.results else None


def compile_layers(
    graph: ModelGraph,
    builder: KernelBuilder,
    tuning: Tuning | None,
    report: Callable[[str], object],
    precision: str,
) -> list[Layer]:
    """Groups a graph into layers, and looks up or tunes a kernel for each."""
    layering, target = Layering(graph, precision), builder.target
    workloads = layering.workloads(layering.groups)
    report(f"Read {graph.name}: {len(workloads)} layer(s)")
    tuning = tuning if workloads else None
    builder.expect_weights(sum(t.size_bytes for w in workloads for t in w.inputs if t.constant))

    # Tuning inside the model needs this machine's own database, and a backend that can do it.
    can_search = tuning and tuning.is_replaceable and backend_for(target).searches_in_models
    searched = builder.results if can_search else None
    seconds, regrouped_speedup = tuning.seconds if tuning else 0, 1.0
    if tuning and graph.sizing:
        if searched:
            speedup = RangedTuning(graph, layering, builder, searched).run(seconds, report)
            report(f"Tuned: the whole model is {speedup:.2f} times as fast as before")
        else:
            tuning.run(merged(map(Entry, workloads)), seconds)
        tuning = None
    elif searched:
        builder.look_up(workloads)  # which the budget does not pay for
        regrouping = Regrouping(graph, layering, builder, searched)
        regrouped_speedup, spent_s = regrouping.run(seconds, report)
        seconds = max(seconds - spent_s, 0)
    groups = layering.remembered(target, builder.results)
    workloads, layers_of = layering.workloads(groups), partial(layering.layers, groups)

    kernels = builder.look_up(workloads)
    report(f"Compiled {len({kernel.binary for kernel in kernels})} kernel(s) for {target}")
    builder.stop_children()

    def linked(own: Sequence[Compiled]) -> Model:
        return link(graph, layers_of(own), target, _roofline(builder))

    def blueprint_of(own: Sequence[Compiled]) -> Blueprint:
        return blueprint(graph, layers_of(own), target, _roofline(builder))

    if tuning:
        if searched:
            search = ModelSearch(
                kernels, blueprint_of, graph.elements, searched, report, builder.has_cold_weights
            )
            kernels, speedup = search.run(seconds)
        else:
            deadline = time.monotonic() + seconds
            tuning.run(merged(map(Entry, workloads)), (1 - _CHOOSING_SHARE) * seconds)
            kernels, speedup = fastest_in_model(kernels, builder, linked, deadline)
        builder.forget()
        builder.stop_children()
        speedup *= regrouped_speedup
        report(f"Tuned: the whole model is {speedup:.2f} times as fast as before")
    if searched:  # equal layers were tuned as one, and its result is to have the names of all
        tasks = (Task(workload, target) for workload, _ in merged(map(Entry, workloads)))
        searched.register(*filter(searched.best, tasks))
    return layers_of(kernels)


def layer_workloads(graph: ModelGraph, precision: str) -> list[Workload]:
    """Gives the workload of each layer that `compile_graph` would make, before any are joined."""
    layering = Layering(graph, precision)
    return layering.workloads(layering.groups)
