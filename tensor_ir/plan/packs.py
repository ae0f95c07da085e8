"""Packs: an operand copied into a panel, laid out in the order in which the loops below read it.

With `k:256 [pack B] j:16 k:1 j:1 vector`, the read `B[k,j]` becomes a read of a panel whose
levels are `[j // 16][k][j % 16]`, and a nest of its own fills that panel.
"""

import functools
import math
from collections.abc import Mapping

from tensor_ir.dtypes import arithmetic_dtype
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Expr, Read, map_reads
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.plan.formula import Formula, build_formula
from tensor_ir.plan.loops import count_loops
from tensor_ir.plan.nest import Buffer, Level, Loops, Nest, PlannedLoop, Range, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Loop, LoopKind

_UNROLLED_VECTORS = 4
_WIDENING_REUSE = 8  # with less, narrow elements save more in traffic than they cost to convert
_PARALLEL_BYTES = 32 * 1024  # a smaller panel is filled sooner than threads start


@functools.lru_cache(maxsize=2048)
def panel_read(graph: Graph, stage: str, number: int) -> Read:
    """The read of the panel that stands in for the stage's `number`-th read."""
    owner = graph.stage[stage]
    if number >= len(owner.reads):
        raise ScheduleError(f"{stage}: no read {number} to pack; it has {len(owner.reads)}")
    used = owner.reads[number].variables()
    return Read(f"{stage}.pack{number}", tuple(Index.of(a) for a in owner.extents if a in used))


@functools.lru_cache(maxsize=2048)
def packed_formula(
    graph: Graph, stage: str, numbers: tuple[int, ...], inlined: frozenset[str]
) -> Formula:
    owner = graph.stage[stage]
    panels: dict[Read, Expr] = {owner.reads[n]: panel_read(graph, stage, n) for n in numbers}
    return build_formula(graph, owner, map_reads(owner.body, lambda r: panels.get(r, r)), inlined)


@functools.lru_cache(maxsize=2048)
def copy_formula(graph: Graph, stage: str, number: int, inlined: frozenset[str]) -> Formula:
    return build_formula(graph, graph.stage[stage], graph.stage[stage].reads[number], inlined)


def plan_pack(
    graph: Graph,
    stage: str,
    number: int,
    depth: int,
    host: Loops,
    inlined: frozenset[str],
    buffers: Mapping[str, Buffer],
    lanes: int,
    threads: int,
    narrow_panels: bool,
) -> tuple[Nest, Buffer]:
    """The copying nest and its panel. One that needs no outer loop runs as a launch of its own."""
    write = panel_read(graph, stage, number)
    formula = copy_formula(graph, stage, number, inlined)
    axes = write.variables()
    ranges = {axis: host.covered(axis, depth) for axis in axes}
    sources = [buffers[read.tensor] for read in formula.reads]
    storage = Storage.LOCAL
    if (
        depth == 0
        and not any(covered.origin.terms for covered in ranges.values())
        and all(source.storage is not Storage.LOCAL for source in sources)
    ):
        fixed = all(source.name in graph.constants for source in sources)
        storage = Storage.PACKED if fixed else Storage.SHARED
    origin = tuple(covered.origin for covered in ranges.values())
    dtype = graph.dtypes[graph.stage[stage].reads[number].tensor]
    reuse = math.prod(size for axis, size in host.spans[0].items() if axis not in axes)
    if reuse >= _WIDENING_REUSE or formula.reads != formula.steps or formula.reads[0].fill:
        dtype = arithmetic_dtype(dtype, graph.dtype)
    order, streams = host.loops[depth:], 1
    if narrow_panels and storage is Storage.PACKED and host.vector and host.vector.axis in axes:
        order, streams = _with_vectors_apart(order, axes)
    panel = Buffer(write.tensor, storage, dtype, origin, _levels(order, axes), streams=streams)

    slopes = {axis: sources[0].slope(formula.reads[0], axis) if sources else None for axis in axes}
    cases = _whole_cases(graph, graph.stage[stage].reads[number], inlined, axes, panel.levels)
    levels = tuple(level for level in panel.levels if axes[level.dimension] not in cases)
    loops = _copy_loops(axes, levels, slopes, lanes, cases)
    if storage is not Storage.LOCAL and threads > 1 and panel.size_bytes >= _PARALLEL_BYTES:
        loops = _in_parallel(loops, ranges, threads)
    space = count_loops(write.tensor, ranges, loops)
    return Nest(
        write.tensor, space, graph.stage[stage].extents, formula, write, is_pack=True
    ), panel


def _with_vectors_apart(
    loops: tuple[PlannedLoop, ...], axes: list[str]
) -> tuple[tuple[PlannedLoop, ...], int]:
    """Lifts the loop over a tile's vectors up to the previous loop on its axis, or to the top.

    It also gives how many streams that makes. A core's prefetchers run only so far ahead in each,
    so several bring in a third more than one.
    """
    walking = [(n, loop) for n, loop in enumerate(loops) if loop.axis in axes and loop.trips > 1]
    for old, lifted in reversed(walking):
        if lifted.kind is LoopKind.UNROLL and not lifted.reduces:
            new = max([0, *(n + 1 for n, loop in walking if loop.axis == lifted.axis and n < old)])
            return (*loops[:new], lifted, *loops[new:old], *loops[old + 1 :]), lifted.trips
    return loops, 1


def _levels(loops: tuple[PlannedLoop, ...], axes: list[str]) -> tuple[Level, ...]:
    levels: list[Level] = []
    for loop in loops:
        if loop.axis in axes and loop.trips > 1:
            level = Level(axes.index(loop.axis), loop.step, loop.trips)
            if levels and levels[-1].dimension == level.dimension:
                level = level._replace(tiles=levels.pop().tiles * loop.trips)
            levels.append(level)
    return tuple(levels)


def _whole_cases(
    graph: Graph, read: Read, inlined: frozenset[str], axes: list[str], levels: tuple[Level, ...]
) -> list[str]:
    """The axes that choose between an inlined stage's cases, and that are one level of the panel."""
    if read.tensor not in inlined:
        return []
    source = graph.stage[read.tensor]
    pairs = zip(source.axes, read.indices, strict=True)
    choosing = {index.variable for axis, index in pairs if axis.name in source.cases}
    walked = [axes[level.dimension] for level in levels]
    return [axis for axis in walked[:-1] if axis in choosing and walked.count(axis) == 1]


def _copy_loops(
    axes: list[str],
    levels: tuple[Level, ...],
    slopes: Mapping[str, int | None],
    lanes: int,
    cases: list[str],
) -> list[Loop]:
    """Walks the source in address order. Where the contiguous axes differ, tiles are transposed."""
    if not levels:
        return []
    run = {axes[level.dimension]: level.tiles for level in levels}  # the finest level wins
    written = axes[levels[-1].dimension]
    near = [axis for axis in run if slopes[axis] == 1 and run[axis] >= min(4, lanes)]
    if near and slopes[written] not in (1, 2) and not cases:
        read = max(near, key=run.__getitem__)
        widths = {written: min(run[written], lanes), read: min(run[read], lanes)}
        tile = [Loop(written, 1, LoopKind.UNROLL), Loop(read, 1, LoopKind.VECTOR)]
    else:
        few = run[written] <= (1 if cases else _UNROLLED_VECTORS) * lanes
        widths = {written: run[written] if few else lanes}
        tile = [Loop(written, lanes, LoopKind.UNROLL), Loop(written, 1, LoopKind.VECTOR)]
    walking = []
    for dimension, step, tiles in levels:
        width = widths.get(axes[dimension], 1) if step == 1 else 1
        if width < tiles:
            walking.append(Loop(axes[dimension], step * width))
    walking.sort(key=lambda loop: -abs(slopes[loop.axis] or 1) * loop.step)
    return walking + [Loop(axis, 1, LoopKind.UNROLL) for axis in cases] + tile


def _in_parallel(loops: list[Loop], ranges: Mapping[str, Range], threads: int) -> list[Loop]:
    tasks: dict[str, int] = {}
    for loop in loops:
        enough = math.prod(tasks.values()) >= 4 * threads
        if enough or loop.kind is not LoopKind.SERIAL or loop.axis in tasks:
            break
        tasks[loop.axis] = ceil_div(ranges[loop.axis].size, loop.step)
    parallel = [loop._replace(kind=LoopKind.PARALLEL) for loop in loops[: len(tasks)]]
    return parallel + loops[len(tasks) :]
