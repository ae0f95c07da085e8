"""Packs on a GPU: all threads of a block copy an operand's box into shared memory.

Neighbouring threads take neighbouring 16-byte pieces of the source, so the loads coalesce.
"""

import math
from collections.abc import Mapping

from tensor_ir.dtypes import arithmetic_dtype
from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.instructions.values import exact_dtype
from tensor_ir.plan.formula import Formula
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.loops import count_loops
from tensor_ir.plan.nest import Buffer, Level, Nest, Range, Storage
from tensor_ir.plan.packs import copy_formula, panel_read
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Loop, LoopKind, Pack
from tensor_ir.targets.gpu import ACCESS_BYTES, BANK_ROW_BYTES
from tilewright_runtime.tensors import DTYPE_BYTES

# The most accesses that one thread unrolls, with one buffer and with several. A larger panel is
# filled in several rounds, which cannot run ahead.
_MAX_UNROLLED, _MAX_UNROLLED_AHEAD = 16, 64
_WORD_BYTES = 4  # a copy is not made narrower than this to keep more threads busy


def source_order(graph: Graph, formula: Formula, axes: list[str]) -> list[str]:
    """Orders the axes as in the formula's read with the most axes, the contiguous one last."""
    source = max(formula.reads, key=lambda read: len(read.variables()), default=None)

    def distance(axis: str) -> float:
        slope = graph.slope(source, axis) if source else 0
        return abs(slope) if slope else math.inf

    return sorted(axes, key=distance, reverse=True)


def plan_pack(
    graph: Graph, stage: str, pack: Pack, consumer: Tile, inlined: frozenset[str], threads: int
) -> tuple[Nest, Buffer]:
    """Gives the nest in which a block's `threads` copy a packed read, and the panel that it fills."""
    write = panel_read(graph, stage, pack.read)
    formula, axes = copy_formula(graph, stage, pack.read, inlined), write.variables()
    if pack.along and pack.along not in axes:
        raise ScheduleError(
            f"{stage}: read {pack.read} cannot be packed along {pack.along}; "
            f"it has {', '.join(axes) or 'no axes'}"
        )
    ranges = {axis: _reached(consumer, axis, pack.depth) for axis in axes}
    order = source_order(graph, formula, axes)
    dtype = arithmetic_dtype(graph.dtypes[graph.stage[stage].reads[pack.read].tensor], graph.dtype)
    if consumer.matrix:
        dtype = exact_dtype(graph, graph.stage[stage].reads[pack.read])
    layout = sorted(order, key=lambda axis: axis == pack.along)
    sizes = [ranges[axis].size for axis in layout]
    if sizes:
        sizes[-1] += pack.pad
    panel = Buffer(
        write.tensor,
        Storage.LOCAL,
        dtype,
        tuple(covered.origin for covered in ranges.values()),
        tuple(Level(axes.index(axis), 1, size) for axis, size in zip(layout, sizes, strict=True)),
        copies=pack.buffers,
        swizzle=_swizzled_run(stage, sizes, dtype) if pack.swizzle else 0,
    )
    most = _MAX_UNROLLED if pack.buffers == 1 else _MAX_UNROLLED_AHEAD
    loops = _copy_loops(
        order, ranges, threads, _copy_width(graph, formula, order, ranges, threads), most
    )
    if pack.buffers > 1 and any(loop.kind is LoopKind.SERIAL for loop in loops):
        raise ScheduleError(
            f"{stage}: the panel of read {pack.read} is too large to fetch ahead; "
            f"use one buffer, or smaller steps"
        )
    space = count_loops(write.tensor, ranges, loops)
    nest = Nest(write.tensor, space, graph.stage[stage].extents, formula, write, is_pack=True)
    return nest, panel


def _reached(consumer: Tile, axis: str, depth: int) -> Range:
    """Gives the range of `axis` that a panel at `depth` holds.

    Its size is all that the tile touches, even past an edge, and its ends say how much of that
    exists.
    """
    covered, reach = consumer.space.covered(axis, depth), consumer.reach(axis, depth)
    if reach == covered.size:
        return covered
    ends = (Index((), covered.size), *covered.ends)
    return covered._replace(lengths=(reach, *covered.lengths), ends=ends)


def _swizzled_run(stage: str, sizes: list[int], dtype: str) -> int:
    """Gives `Buffer.swizzle` for a panel of these sizes: a row, or a row of the banks if that is more."""
    row_bytes = sizes[-1] * DTYPE_BYTES[dtype] if sizes else 0
    if row_bytes < ACCESS_BYTES or row_bytes & (row_bytes - 1):
        raise ScheduleError(
            f"{stage}: a swizzled panel's rows must be 16 bytes times a power of two, not "
            f"{row_bytes}; use pad instead"
        )
    return max(row_bytes, BANK_ROW_BYTES) // DTYPE_BYTES[dtype]


def _copy_loops(
    order: list[str], ranges: Mapping[str, Range], threads: int, width: int, most_accesses: int
) -> list[Loop]:
    """Gives the loops that fill a panel in pieces of `width` elements.

    From the contiguous axis outwards, each axis is shared among the threads that are left. What
    remains of it is unrolled, up to `most_accesses` for a thread, and then walked serially.
    """
    if not order:
        return []
    serial: list[Loop] = []
    unrolled: list[Loop] = []
    spread: list[Loop] = []
    accesses = 1
    for axis in reversed(order):
        step = width if axis == order[-1] else 1
        pieces = ranges[axis].size // step
        sharing = min(pieces, threads)
        threads //= sharing
        copies = min(ceil_div(pieces, sharing), most_accesses // accesses)
        accesses *= copies
        spread.insert(0, Loop(axis, step, LoopKind.THREAD))
        unrolled.insert(0, Loop(axis, step * sharing, LoopKind.UNROLL))
        if sharing * copies < pieces:
            serial.insert(0, Loop(axis, step * sharing * copies))
    return [*serial, *unrolled, *spread, Loop(order[-1], 1, LoopKind.UNROLL)]


def _copy_width(
    graph: Graph, formula: Formula, order: list[str], ranges: Mapping[str, Range], threads: int
) -> int:
    """Gives the elements in one access: as many as are aligned, while most threads still get a piece."""
    along = order[-1] if order else ""
    source = next((read for read in formula.reads if graph.slope(read, along) == 1), None)
    if source is None:
        return 1
    origin = ranges[along].origin
    multiples = [*ranges[along].lengths, origin.offset, *(scale for _, scale in origin.terms)]
    multiples += [source.indices[-1].offset, *(graph.slope(source, a) or 0 for a in order[:-1])]
    elements = math.prod(covered.size for covered in ranges.values())
    element_bytes = DTYPE_BYTES[graph.dtypes[source.tensor]]
    width = ACCESS_BYTES // element_bytes
    while any(multiple % width for multiple in multiples):
        width //= 2
    while width > max(1, _WORD_BYTES // element_bytes) and 2 * elements < width * threads:
        width //= 2
    return width
