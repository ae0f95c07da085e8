"""Packs: an operand copied into a panel, laid out in the order in which the loops below read it.

With `k:256 [pack B] j:16 k:1 j:1 vector`, the read `B[k,j]` becomes a read of a panel whose
levels are `[j // 16][k][j % 16]`, and a nest of its own fills that panel.
"""

import functools
import math
from collections.abc import Mapping

from tensor_ir.dtypes import arithmetic_dtype
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Expr, Read, indices_of, map_reads
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.plan.formula import Formula, build_formula
from tensor_ir.plan.loops import count_loops
from tensor_ir.plan.nest import (
    SHARED_PARTS,
    Buffer,
    Level,
    Loops,
    Nest,
    PlannedLoop,
    Range,
    Storage,
)
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Loop, LoopKind

_UNROLLED_VECTORS = 4  # a row of up to this many is copied without a loop
_LEAST_TRANSPOSED_RUN = (
    4  # contiguous elements of the source that make a transposing copy worthwhile
)
_TASKS_PER_THREAD = 4  # a parallel copy takes no more loops once it has so many
_WIDENING_REUSE = 8  # with less, narrow elements save more in traffic than they cost to convert
_PARALLEL_BYTES = 32 * 1024  # a smaller panel is filled sooner than threads start


@functools.lru_cache(maxsize=2048)
def panel_read(graph: Graph, stage: str, number: int) -> Read:
    """Gives the read of the panel that stands in for the stage's `number`-th read."""
    used = _packable(graph, stage, number).variables()
    axes = (axis for axis in graph.stage[stage].extents if axis in used)
    return Read(f"{stage}.pack{number}", tuple(map(Index.of, axes)))


def _packable(graph: Graph, stage: str, number: int) -> Read:
    """Gives the stage's `number`-th read, or raises ScheduleError if there is none to pack."""
    owner = graph.stage[stage]
    if number >= len(owner.reads):
        raise ScheduleError(f"{stage}: no read {number} to pack; it has {len(owner.reads)}")
    if owner.reads[number] in owner.tables:
        raise ScheduleError(f"{stage}: read {number} takes an index from data; do not pack it")
    return owner.reads[number]


@functools.lru_cache(maxsize=2048)
def packed_formula(
    graph: Graph, stage: str, numbers: tuple[int, ...], inlined: frozenset[str]
) -> Formula:
    """Gives the stage's formula with the reads at `numbers` replaced by reads of their panels."""
    owner = graph.stage[stage]
    panels: dict[Read, Expr] = {owner.reads[n]: panel_read(graph, stage, n) for n in numbers}
    return build_formula(graph, owner, map_reads(owner.body, lambda r: panels.get(r, r)), inlined)


@functools.lru_cache(maxsize=2048)
def copy_formula(graph: Graph, stage: str, number: int, inlined: frozenset[str]) -> Formula:
    """Gives the formula that fills the panel of the stage's `number`-th read."""
    return build_formula(graph, graph.stage[stage], _packable(graph, stage, number), inlined)


@functools.lru_cache(maxsize=SHARED_PARTS)
def plan_pack(
    graph: Graph,
    stage: str,
    number: int,
    depth: int,
    consumer: Loops,
    inlined: frozenset[str],
    sources: tuple[Buffer, ...],
    lanes: int,
    threads: int,
    narrow_panels: bool,
) -> tuple[Nest, Buffer]:
    """Gives the nest that copies the stage's `number`-th read, and the panel that it fills.

    `consumer` holds the stage's loops, and the pack lies inside the first `depth` of them. A pack
    that needs no outer loop runs as a launch of its own. `sources` has the buffer of each read of the
    `copy_formula`.
    """
    write = panel_read(graph, stage, number)
    formula = copy_formula(graph, stage, number, inlined)
    axes = write.variables()
    ranges = {axis: consumer.covered(axis, depth) for axis in axes}
    storage = _storage(graph, depth, ranges, sources)
    if storage is not Storage.LOCAL:
        ranges = {axis: _without_horizon(covered) for axis, covered in ranges.items()}
    if storage is Storage.PACKED and _needs_sizes(formula, ranges):
        storage = Storage.SHARED
    is_for_all_pieces = storage is Storage.PACKED and bool(graph.dims)
    origin = tuple(covered.origin for covered in ranges.values())
    dtype = graph.dtypes[graph.stage[stage].reads[number].tensor]
    reuse = math.prod(size for axis, size in consumer.spans[0].items() if axis not in axes)
    # A panel keeps a narrow dtype only for a plain copy, whose elements are seldom reused.
    widens = reuse >= _WIDENING_REUSE and not is_for_all_pieces
    if widens or formula.reads != formula.steps or formula.reads[0].fill:
        dtype = arithmetic_dtype(dtype, graph.dtype)
    order, streams = consumer.loops[depth:], 1
    if (
        narrow_panels
        and storage is Storage.PACKED
        and consumer.vector
        and consumer.vector.axis in axes
    ):
        order, streams = _with_vectors_apart(order, axes)
    layout = _levels(order, axes)
    if is_for_all_pieces:
        layout, streams = _levels_for_any_tile(consumer, axes)
    panel = Buffer(write.tensor, storage, dtype, origin, layout, streams=streams)

    slopes = {axis: sources[0].slope(formula.reads[0], axis) if sources else None for axis in axes}
    cases = _whole_cases(graph, graph.stage[stage].reads[number], inlined, axes, panel.levels)
    levels = tuple(level for level in panel.levels if axes[level.dimension] not in cases)
    loops = _copy_loops(axes, levels, slopes, lanes, cases)
    if storage is not Storage.LOCAL and threads > 1 and panel.size_bytes >= _PARALLEL_BYTES:
        loops = _in_parallel(loops, ranges, threads)
    space = count_loops(write.tensor, ranges, loops)
    nest = Nest(write.tensor, space, graph.stage[stage].lengths, formula, write, is_pack=True)
    return nest, panel


def _storage(
    graph: Graph, depth: int, ranges: Mapping[str, Range], sources: tuple[Buffer, ...]
) -> Storage:
    """Gives where a panel lies: it is local if any loop lies around it or refills its source."""
    moves = any(covered.origin.variables() for covered in ranges.values())
    if depth or moves or any(source.storage is Storage.LOCAL for source in sources):
        return Storage.LOCAL
    is_constant = all(source.name in graph.constants for source in sources)
    return Storage.PACKED if is_constant else Storage.SHARED


def _without_horizon(covered: Range) -> Range:
    """Drops the limits that change with an outer loop, for a copy that is made once before all loops."""
    return covered._replace(limits=tuple(end for end in covered.limits if not end.variables()))


def _needs_sizes(formula: Formula, ranges: Mapping[str, Range]) -> bool:
    """Tells whether a copy depends on a run-time size, which bind is not told."""
    indices = (index for step in formula.steps for index in indices_of(step))
    is_ranged = any(covered.limits or covered.origin.sizes() for covered in ranges.values())
    return is_ranged or any(index.sizes() for index in indices)


def _levels_for_any_tile(consumer: Loops, axes: list[str]) -> tuple[tuple[Level, ...], int]:
    """Gives a layout that depends only on the vector's axis, and how many streams a tile reads of it.

    Its panels are one vector wide and as long as the constant, so all the pieces of a range can share it.
    """
    vector, spans = consumer.vector, consumer.spans[0]
    across = vector.axis if vector and not vector.reduces and vector.axis in axes else None
    levels = [Level(n, 1, spans[axis]) for n, axis in enumerate(axes) if axis != across]
    streams = 1
    if vector and across:
        dimension, width = axes.index(across), vector.trips
        levels = [
            Level(dimension, width, ceil_div(spans[across], width)),
            *levels,
            Level(dimension, 1, width),
        ]
        streams = math.prod(loop.trips for loop in consumer.unrolled if loop.axis == across)
    return tuple(level for level in levels if level.tiles > 1), streams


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
    """Gives the layout that these loops walk in address order. Neighbours on one axis share a level."""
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
    """Gives the axes that choose between an inlined stage's cases, and are one level of the panel.

    The copy unrolls those whole, so that the cases share their work.
    """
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
    """Gives the loops that fill a panel, which walk the source in address order.

    `slopes` says how far each axis moves in the source. Where the source and the panel are
    contiguous along different axes, each tile is transposed in registers.
    """
    if not levels:
        return []
    run = {axes[level.dimension]: level.tiles for level in levels}  # the finest level wins
    written = axes[levels[-1].dimension]
    least_run = min(_LEAST_TRANSPOSED_RUN, lanes)
    contiguous = [axis for axis in run if slopes[axis] == 1 and run[axis] >= least_run]
    if contiguous and slopes[written] not in (1, 2) and not cases:
        read = max(contiguous, key=run.__getitem__)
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
    """Gives the loops with the outermost ones made parallel, until the threads have enough tasks."""
    tasks: dict[str, int] = {}
    for loop in loops:
        enough = math.prod(tasks.values()) >= _TASKS_PER_THREAD * threads
        if enough or loop.kind is not LoopKind.SERIAL or loop.axis in tasks:
            break
        tasks[loop.axis] = ceil_div(ranges[loop.axis].size, loop.step)
    parallel = [loop._replace(kind=LoopKind.PARALLEL) for loop in loops[: len(tasks)]]
    return parallel + loops[len(tasks) :]
