"""Compiles the regions of a captured graph, and keeps those that are right and not slower.

This imports the whole compiler, so a process that finds its graphs in the cache never loads it.
"""

import operator
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from model_graph.model import ModelGraph
from model_graph.nodes import UnsupportedError
from tensor_ir.entries import Entry, merged
from tensor_ir.errors import (
    ScheduleError,
    ServerError,
    TuningError,
    VariableSizeError,
    WorkloadError,
)
from tensor_ir.targets.base import BaseTarget
from tilewright.client import Client
from tilewright.pytorch import judging
from tilewright.pytorch.capture import facts
from tilewright.pytorch.constants import elements
from tilewright.pytorch.eager import Tensors
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Compilation, Given
from tilewright.pytorch.recording import operator_name
from tilewright.pytorch.regions import Region, find_regions
from tilewright.pytorch.report import Row
from tilewright.pytorch.steps import CompiledRegion, RegionStep
from tilewright.sources import Source
from tilewright_runtime.sizes import most
from tuner.answer import Match
from tuner.budget import DEFAULT_SECONDS
from tuner.models.building import KernelBuilder
from tuner.models.compiling import Tuning, compile_layers, layer_workloads
from tuner.models.layers import Layer
from tuner.models.linking import blueprint

_REFUSALS = (UnsupportedError, VariableSizeError, WorkloadError, ScheduleError, TuningError)


def compile_regions(
    graph: Any,
    arguments: Sequence[Any],
    device: Any,
    target: BaseTarget,
    options: Options,
    tunes: bool,
) -> Compilation:
    """Compiles a captured graph for the target of a device. If it `tunes`, that uses up the budget."""
    regions, source = find_regions(graph, device), _source(options)
    with source.builder(target, will_tune=tunes and bool(regions)) as builder:
        compiler = _Compiler(graph, Given(graph).tensors(arguments), builder, options.precision)
        if tunes and options.seconds:
            started = time.monotonic()
            if compiler.tune(regions, source, options.seconds):
                options.seconds -= time.monotonic() - started
        compiler.compile(regions)
    entries = merged(compiler.entries) if options.server else []
    served = list(zip(entries, _served_schedules(entries, options, target), strict=True))
    left = [node.name for node in compiler.left]
    return Compilation(
        compiler.kept, left, compiler.rows, served, compiler.slower, compiler.is_checked
    )


def is_still_served(compilation: Compilation, options: Options, target: BaseTarget) -> bool:
    """Says whether the server has the same schedules as when the graph was compiled."""
    entries, schedules = zip(*compilation.served, strict=True)
    return _served_schedules(entries, options, target) == list(schedules)


def queue_misses(compilation: Compilation, options: Options, target: BaseTarget) -> None:
    """Queues one job for the workloads that the server has not tuned."""
    entries = [entry for entry, _ in compilation.served]
    answers = _source(options).answers([entry.workload for entry in entries], target)
    misses = [
        e for e, answer in zip(entries, answers, strict=True) if not (answer and answer.checked)
    ]
    if options.server and misses:
        with suppress(ServerError), Client(options.server, options.token) as client:
            client.submit(misses, DEFAULT_SECONDS * len(misses), target=target)


def _source(options: Options) -> Source:
    return Source(options.db, options.server, options.token)


def _served_schedules(entries: Sequence[Entry], options: Options, target: BaseTarget) -> list[Any]:
    answers = _source(options).answers([entry.workload for entry in entries], target)
    return [answer and answer.schedule for answer in answers]


class _Compiler:
    """Holds what has been found so far about the regions of one graph."""

    def __init__(self, graph: Any, given: Tensors, builder: KernelBuilder, precision: str) -> None:
        self._graph, self._given, self._builder = graph, given, builder
        self._precision = precision
        self._nodes = {node.name: node for node in graph.nodes}
        self._elements = partial(elements, self._nodes, given)
        self._tuned: dict[Region, tuple[ModelGraph, list[Layer]]] = {}
        self.left = [node for node in graph.nodes if node.op != "output" and facts(node).reason]
        self.kept: list[CompiledRegion] = []
        self.slower: list[tuple[CompiledRegion, int]] = []
        self.is_checked = True
        self.rows: list[Row] = []
        self.entries: list[Entry] = []

    def tune(self, regions: Sequence[Region], source: Source, seconds: float) -> bool:
        """Tunes the layers of all regions under one budget, and says whether there were any.

        The region with the most work then tries its layers' best trials inside its whole model.
        """
        graphs, entries = {}, list[Entry]()
        for region in regions:
            with suppress(*_REFUSALS):  # `compile` deals with that
                graph = region.graph(self._elements)
                if own := layer_workloads(graph, self._precision):
                    entries += map(Entry, own)
                    graphs[region] = graph
        if not graphs:
            return False

        def tune_all(_: Sequence[Entry], own_seconds: float) -> None:
            source.tune(merged(entries), own_seconds, self._builder.target)

        heaviest = max(
            graphs, key=lambda r: sum(most(node.flops) for node in graphs[r].network.nodes)
        )
        tuning = Tuning(seconds, tune_all, is_replaceable=len(graphs) == 1 and not source.server)
        layers = compile_layers(graphs[heaviest], self._builder, tuning, _ignore, self._precision)
        self._tuned[heaviest] = graphs[heaviest], layers
        return True

    def compile(self, regions: Sequence[Region]) -> None:
        """Compiles and judges each region. One that fails is halved, until the fault stands alone.

        Halving also saves a model that only amplifies rounding, since each half starts from eager's values.
        """
        wanted = [node for region in regions for node in region.inputs]
        rehearsal = judging.Rehearsal(
            self._graph, self._given, wanted + self.left if regions else []
        )
        tensors = rehearsal.tensors
        while regions := [half for region in regions for half in self._attempt(region, tensors)]:
            wanted = [node for region in regions for node in region.inputs]
            tensors = judging.Rehearsal(self._graph, self._given, wanted).tensors
        self.rows += [
            Row(operator_name(node), facts(node).reason, None, rehearsal.latencies_s.get(node))
            for node in self.left
            if node.target is not operator.getitem or node.args[0] not in self.left
        ]

    def _attempt(self, region: Region, tensors: Tensors) -> list[Region]:
        """Keeps a region or leaves it to PyTorch, or else gives its halves to be tried in its place."""
        row = Row(region.name)
        try:
            graph, layers = self._compiled(region)
            if not layers:
                self.rows.append(row._replace(reason="it only copies"))
                return []
            compiled = CompiledRegion(
                blueprint(graph, layers, self._builder.target),
                [node.name for node in region.inputs],
                [node.name for node in region.weights],
                any(
                    "winograd" in name
                    for layer in layers
                    for name in layer.answer.schedule.rewrites
                ),
            )
            step = RegionStep(compiled, self._nodes)
            reason, error = judging.verdict(step, tensors, self._precision)
            used = {name for layer in layers for name in layer.answer.plan.instructions}
            row = row._replace(
                match=self._match(region, layers),
                reason=reason,
                error=error,
                instructions=tuple(sorted(used)),
            )
        except _REFUSALS as refusal:
            row = row._replace(reason=str(refusal))
        if row.reason and row.reason.startswith(judging.UNCHECKED):
            self.is_checked = False
        if row.reason and (halves := region.halves()):
            return halves
        if not row.reason:
            self.entries += [Entry(layer.answer.task.workload) for layer in layers]
            row = judging.timed(row, step, tensors)
            if row.reason:
                self.slower.append((compiled, len(self.rows)))
            else:
                self.kept.append(compiled)
        self.rows.append(row)
        return []

    def _match(self, region: Region, layers: Sequence[Layer]) -> Match:
        """Gives the grade of the least sure kernel. One that held its own against a winner is as sure."""
        answers = [layer.answer for layer in layers]
        if region in self._tuned:
            winners = self._builder.tuned([answer.task.workload for answer in answers])
            answers = [winner or answer for winner, answer in zip(winners, answers, strict=True)]
        return max((answer.match for answer in answers), key=get_args(Match).index)

    def _compiled(self, region: Region) -> tuple[ModelGraph, list[Layer]]:
        if region in self._tuned:
            return self._tuned[region]
        graph = region.graph(self._elements)
        return graph, compile_layers(graph, self._builder, None, _ignore, self._precision)


def _ignore(line: str) -> None:
    """Drops a line of progress."""
