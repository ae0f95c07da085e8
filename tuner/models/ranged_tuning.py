"""Tunes a model whose sizes are ranges, inside that model.

The range of its main dim is cut into parts. For each, the model is linked with kernels for only that
part and is searched as any other, on an input of a size that is typical there. Each layer's winners
are then joined into one schedule with pieces, which is checked and stored for the whole range.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from db.results import Results
from measure.points import edge_points
from model_graph.model import ModelGraph
from tensor_ir.task import Task
from tilewright_runtime.sizes import Dim, Point
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.models.blueprint import Blueprint
from tuner.models.building import Compiled, KernelBuilder
from tuner.models.layering import Layering
from tuner.models.linking import blueprint
from tuner.models.searching import ModelSearch
from tuner.models.storing import store
from tuner.ranges.joining import carried_over, with_pieces
from tuner.ranges.parts import TUNED_ENDS, Part, cut, typical_value
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_JOINING_SHARE = 0.12  # of the budget, for compiling, checking and storing the joined schedules
_LEAST_SEARCH_S = (
    6.0  # linking and storing would take all of less, so such a part is only looked up
)
_CHECK_S = 30.0  # one layer's check may take so long, even when the budget is spent


class RangedTuning:
    """One run of tuning for a model with ranges. It leaves its results in the database."""

    def __init__(
        self, graph: ModelGraph, layering: Layering, builder: KernelBuilder, results: Results
    ) -> None:
        self._graph, self._layering, self._builder, self._results = (
            graph,
            layering,
            builder,
            results,
        )
        self._dim = graph.main_dim()
        self._parts = cut(self._dim, TUNED_ENDS, graph.expected.get(self._dim.name, ()))

    def run(self, seconds: float, report: Callable[[str], object]) -> float:
        """Searches each part, and gives how many times as fast the model is, averaged by their shares."""
        end = time.monotonic() + (1 - _JOINING_SHARE) * seconds
        by_share = sorted(self._parts, key=lambda part: (part.share, part.dim))
        waiting = by_share[-max(int(seconds / _LEAST_SEARCH_S / 2), 1) :]
        speedup, kernels = 1.0, dict[Part, list[Compiled]]()
        try:
            for part in self._parts:
                kernels[part] = self._builder.look_up(self._layering.narrowed_workloads(part.dim))
            self._builder.stop_children()
            while waiting:
                share = waiting[0].share / sum(part.share for part in waiting)
                part, own_s = waiting.pop(0), max(end - time.monotonic(), 1) * share
                report(f"Tuning for {part.dim}")
                kernels[part], own_speedup = self._search(part, kernels[part], report).run(own_s)
                speedup *= own_speedup**part.share
        finally:
            self._builder.forget()
        self._store_joined([kernels[part] for part in self._parts])
        return speedup

    def _search(
        self, part: Part, kernels: Sequence[Compiled], report: Callable[[str], object]
    ) -> ModelSearch:
        graph, target = self._graph, self._builder.target
        # A contest runs a model at its largest sizes, so these are made the typical ones.
        point = self._typical_point(part.dim)
        timed = replace(graph, sizing=graph.sizing.narrowed(Dim(n, v, v) for n, v in point.items()))

        def blueprint_of(own: Sequence[Compiled]) -> Blueprint:
            layers = self._layering.layers(self._layering.groups, own, part.dim)
            return blueprint(timed, layers, target, self._results.roofline(target))

        is_cold = self._builder.has_cold_weights
        return ModelSearch(kernels, blueprint_of, graph.elements, self._results, report, is_cold)

    def _typical_point(self, main: Dim) -> Point:
        sizing, expected = self._graph.sizing.narrowed([main]), self._graph.expected
        wanted = {dim.name: typical_value(dim, expected.get(dim.name, ())) for dim in sizing.dims}
        return sizing.nearest(wanted) or self._graph.sizing.largest

    def _store_joined(self, by_part: Sequence[Sequence[Compiled]]) -> None:
        """Stores one schedule for each layer, which models get from now on if it passes its check."""
        target, answers = self._builder.target, {}
        workloads = self._layering.workloads(self._layering.groups)
        for workload, *own in zip(workloads, *by_part, strict=True):
            if workload.key not in answers and own[0].answer.task.workload.key != workload.key:
                answers[workload.key] = _joined(Task(workload, target), [k.answer for k in own])
        if not (joined := list(filter(None, answers.values()))):
            return
        turns = Turns()
        with backend_for(target).measurer(joined[0].task.workload.program, target) as measurer:
            for answer in joined:
                program = answer.task.workload.program
                stops = [(point, [answer.schedule]) for point in edge_points(program, answer.plan)]
                with turns.take(measurer, lambda: False):
                    measurer.load(program)
                    found = measurer.sweep(stops, 0, time.monotonic() + _CHECK_S)
                    faults = [at.get(answer.schedule, "it does not compile") for at in found]
                    if fault := next((f for f in faults if isinstance(f, str)), None):
                        logger.warning(
                            "A kernel for %s was rejected: %s", answer.task.workload.name, fault
                        )
                    elif len(found) == len(stops):
                        store(answer, True, self._results, measurer, _CHECK_S)


def _joined(task: Task, parts: Sequence[Answer]) -> Answer | None:
    """Joins the answers for a layer's parts, which are in rising order."""
    *smaller, last = parts
    if (whole := carried_over(task, last.task, last.schedule)) is None:
        return None
    whole_dims = set(task.workload.program.sizing.dims)
    narrowed = (
        (
            next(dim for dim in part.task.workload.program.sizing.dims if dim not in whole_dims),
            part.schedule,
        )
        for part in smaller
    )
    return Answer(task, with_pieces(task, whole, list(narrowed)), "predicted")
