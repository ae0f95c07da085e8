"""Fits a sketch to a range of sizes. It is drawn and timed at the largest, but has to serve them all."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from search_space.cpu.draft import CpuSketch, Draft, PackMark
from tensor_ir.errors import ScheduleError
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.plan.pieces import SMALL_CONSTANT_BYTES
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Loop, LoopKind
from tilewright_runtime.sizes import is_ranged, least

_SHARES_OF_CAPACITY = (0.15, 0.22, 0.3, 0.4, 0.55, 0.75)  # at which the threads' balance is judged
_FEWEST_COLUMNS = 16  # that fill a vector
_BALANCED_ENOUGH = 0.9  # of what the smallest steps would give


def fitted_to_range(sketch: CpuSketch, graph: Graph) -> CpuSketch:
    """Packs every large constant, so that pieces can share it, and keeps the threads evenly loaded."""
    for name, draft in sketch.drafts.items():
        stage = graph.stage[name]
        fitted = _balanced(_with_packed_constants(draft, stage, graph), stage, sketch.threads)
        sketch = sketch if fitted == draft else sketch.with_draft(name, fitted)
    return sketch


def _large_constants(stage: FlatStage, graph: Graph) -> set[int]:
    """Gives the numbers of a stage's reads of the constants that all pieces have to share."""
    return {
        number
        for number, read in enumerate(stage.reads if stage.reducer else ())
        if read.tensor in graph.constants
        and stage.name not in graph.constants
        and read not in stage.tables
        and graph.size_bytes(read.tensor) > SMALL_CONSTANT_BYTES
        and not is_ranged(stage.lengths[axis] for axis in read.variables())
    }


def unsuited_vector_axes(stage: FlatStage, graph: Graph) -> set[str]:
    """Gives the axes along which vectors would pack the weights in a form that other sizes cannot use.

    Vectors along the weights' own columns suit one row as well as a thousand.
    """
    spatial = {axis.name for axis in stage.axes}
    reads = (stage.reads[n] for n in _large_constants(stage, graph)) if graph.dims else ()
    columns = (axis for read in reads for axis in spatial.intersection(read.variables()))
    if all(stage.extents[axis] < _FEWEST_COLUMNS for axis in columns):
        return set()
    return {a for a in stage.extents if a not in spatial or is_ranged([stage.lengths[a]])}


def _with_packed_constants(draft: Draft, stage: FlatStage, graph: Graph) -> Draft:
    if draft.tile.vector in unsuited_vector_axes(stage, graph):
        raise ScheduleError("its packed weights would not suit the other sizes of the range")
    large = _large_constants(stage, graph)
    return replace(draft.without(*map(PackMark, large)), root_packs=draft.root_packs | large)


def _balanced(draft: Draft, stage: FlatStage, threads: int) -> Draft:
    """Halves the parallel steps along ranged axes for as long as they would leave threads idle."""
    loops = [o for o in draft.outer if isinstance(o, Loop) and o.kind is LoopKind.PARALLEL]
    steps = {loop.axis: loop.step for loop in loops}
    units = {axis: draft.tile.size(axis) for axis in steps if is_ranged([stage.lengths[axis]])}
    if not units:
        return draft
    goal = _BALANCED_ENOUGH * _busy_share(stage, steps | units, threads)
    while _busy_share(stage, steps, threads) < goal:
        axis = max(units, key=lambda axis: steps[axis] / units[axis])
        steps[axis] = ceil_div(steps[axis] // 2, units[axis]) * units[axis] or units[axis]
    outer = (
        o._replace(step=steps[o.axis]) if o in loops and isinstance(o, Loop) else o
        for o in draft.outer
    )
    return replace(draft, outer=tuple(outer))


def _busy_share(stage: FlatStage, steps: Mapping[str, int], threads: int) -> float:
    """Estimates the share of the threads' time that is work, over sizes below the capacity."""
    shares = []
    for share in _SHARES_OF_CAPACITY:
        lengths = (max(least(stage.lengths[a]), share * stage.extents[a], 1) for a in steps)
        shares.append(
            _balance([n / step for n, step in zip(lengths, steps.values(), strict=True)], threads)
        )
    return statistics.fmean(shares)


def _balance(tiles: Sequence[float], threads: int) -> float:
    """Gives the busy share for parallel loops over so many tiles each. The last may be a part of one."""
    work, tasks = math.prod(tiles), math.prod(map(math.ceil, tiles))
    longest = math.prod(min(count, 1) for count in tiles)
    latest = min(ceil_div(tasks, threads) * longest, (work + (threads - 1) * longest) / threads)
    return work / threads / latest
