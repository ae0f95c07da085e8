"""Draws one nest's draft from a template: a tensor-core product, a tiled product, or a stream.

A list that is given to `rng.choice` holds the sizes worth trying, and a repeated entry is likelier.
"""

import math
import random

from search_space.gpu.context import NestContext
from search_space.gpu.factors import WHOLE, Cutter, Draft
from search_space.gpu.tensor_cores import sample_on_tensor_cores, sample_taking
from tensor_ir.schedule import Pack
from tensor_ir.softmax import SOFTMAX_REDUCERS
from tensor_ir.targets.gpu import ACCESS_BYTES, WARP_THREADS
from tilewright_runtime.tensors import DTYPE_BYTES

_WINDOW = 7  # a reducing axis this short may be unrolled whole
_UNROLLED_STEPS = 600  # of a formula without reuse; more only costs registers

_TEMPLATE_CHANCE = 0.9  # that a product gets the best template that it can have, and not the next
_GROUP_BLOCKS_CHANCE = 0.6
_GROUP_SIZES = (4, 8, 16)

# For products with register tiles.
_MOST_THREAD_ROWS = 8  # or columns, that one thread holds
_WIDEST_RUN = 4  # of neighbouring elements, which is one 16-byte access of float32
_DIVIDING_WIDTH_CHANCE = 0.3  # that the run is shortened until it divides its axis
_WINDOW_CHUNK_GROWTH = 3  # a reduction over several axes, like a convolution's, gets longer chunks
_KEEP_SOURCE_ORDER_CHANCE = 0.4
_PACK_CHANCE = 0.9

# For nests that are bound by memory.
_COALESCING_PREFERENCE = 3  # an axis is drawn by this power of the bytes that coalesce along it
_WIDE_ACCESS_CHANCE = 0.85
_SHARE_REDUCTION_CHANCE = 0.4  # that spare threads go to the reduction before the other axes
_SHARE_ROWS_CHANCE = 0.6
_DIRECT_TRANSPOSE_CHANCE = 0.15  # that a transposition does without shared memory
_SHORTEST_SWIZZLED_ROW, _TRANSPOSE_SWIZZLE_CHANCE = 16, 0.3


def sample_draft(
    context: NestContext, threads: int, whole: set[str], may_take_over: bool, rng: random.Random
) -> Draft:
    """Draws a nest that aims at `threads` in a block. One block covers all of each axis in `whole`.

    With `may_take_over`, a producer could hand it its rows in registers.
    """
    is_softmax = context.group.stage.reducer in SOFTMAX_REDUCERS  # which cannot pack its rows
    if may_take_over and rng.random() < _TEMPLATE_CHANCE:
        draft = sample_taking(context, threads, rng)
    elif context.matrix_dtype and not is_softmax and rng.random() < _TEMPLATE_CHANCE:
        draft = sample_on_tensor_cores(context, threads, rng)
    elif context.sides and rng.random() < _TEMPLATE_CHANCE:
        draft = _register_tiled(context, threads, rng)
    else:
        draft = _streaming(context, threads, whole, rng)
    for axis in whole:
        draft = draft.with_factors(axis, rounds=WHOLE)
    if context.sides and rng.random() < _GROUP_BLOCKS_CHANCE:
        rows, _ = context.sides.values()
        draft = draft.with_factors(rows[-1], group=rng.choice(_GROUP_SIZES))
    return draft


def _register_tiled(context: NestContext, threads: int, rng: random.Random) -> Draft:
    """Draws a product in which each thread holds a few rows by a few columns.

    Both operands usually pass through shared memory.
    """
    cutter, (rows, columns) = Cutter(context.sizes), context.sides.values()
    size = rng.choice([2, 4, 4, 8, 8, 8])
    points = [size, min(_MOST_THREAD_ROWS, size * rng.choice([1, 1, 2]))]
    rng.shuffle(points)
    results = math.prod(context.sizes[axis] for axis in rows + columns)
    while context.is_placed and math.prod(points) * threads > max(results, threads):
        points[points.index(max(points))] //= 2  # so that no thread of its kernel is left idle
    across = rng.choice([4, 8, 8, 16])
    spare = 1
    for side, count, lanes in zip(
        (columns, rows), points, (across, WARP_THREADS // across), strict=True
    ):
        width = math.gcd(_WIDEST_RUN, count)
        if rng.random() < _DIVIDING_WIDTH_CHANCE:
            width = math.gcd(width, context.sizes[side[-1]])
        cutter.give("width", width, side[-1:])
        spare = cutter.give("threads", lanes * spare, side)
        cutter.give("repeats", count // width, side)
    cutter.give("threads", spare, context.spatial)
    cutter.share_warps(threads, rows, columns, rng)
    chunk = rng.choice([8, 16, 16, 32]) * (_WINDOW_CHUNK_GROWTH if len(context.reduced) > 1 else 1)
    unrolled = rng.choice([4, 8])
    chunk //= unrolled
    cutter.give(
        "rounds", chunk * cutter.give("width", unrolled, context.reduced[-1:]), context.reduced
    )
    buffers, packs = rng.choice([1, 2, 2, 3]), []
    for number, side in sorted(context.sides.items()):
        source = context.contiguous(number)
        along = (
            source
            if source in context.reduced and rng.random() < _KEEP_SOURCE_ORDER_CHANCE
            else side[-1]
        )
        pad = 0 if along == source == side[-1] else ACCESS_BYTES // DTYPE_BYTES[context.graph.dtype]
        if rng.random() < _PACK_CHANCE:
            packs.append(Pack(number, 0, buffers, along, pad))
    return Draft(cutter.ordered(rows + columns), tuple(packs))


def _streaming(context: NestContext, threads: int, whole: set[str], rng: random.Random) -> Draft:
    """Draws a nest with little reuse. Neighbouring threads lie along an axis on which many bytes coalesce."""
    cutter, spatial, reduced = Cutter(context.sizes), context.spatial, context.reduced
    if not context.traffic:
        return Draft(cutter.factors)
    most = max(context.traffic.values())
    weights = [(moved / most) ** _COALESCING_PREFERENCE for moved in context.traffic.values()]
    (lane,) = rng.choices(list(context.traffic), weights)
    if not reduced and (transposing := _transposing(context, threads, rng)):
        return transposing
    others = [axis for axis in spatial if axis != lane]
    most_copies = max(1, _UNROLLED_STEPS // len(context.group.formula.steps))
    width = context.widest(lane) if rng.random() < _WIDE_ACCESS_CHANCE else 1
    cutter.give("width", width, [lane])
    lanes = max(
        threads // (1 << (math.prod(context.sizes[axis] for axis in others) - 1).bit_length()),
        min(threads, rng.choice([8, 16, 32, 32, 64, 128, 256, 1024])),
    )
    rest = threads // lanes * cutter.give("threads", lanes, [lane])
    sharing = [axis for axis in reduced if axis != lane and context.sizes[axis] > _WINDOW]
    rest = cutter.give(
        "threads",
        rest,
        others + sharing if rng.random() < _SHARE_REDUCTION_CHANCE else sharing + others,
    )
    for axis in reversed(reduced):
        if axis != lane and context.sizes[axis] <= min(_WINDOW, most_copies):
            cutter.give("width", context.sizes[axis], [axis])
            most_copies //= context.sizes[axis]
    repeats = min(rng.choice([1, 2, 4, 4, 8]), max(1, most_copies // width))
    along = [*sharing, lane] if lane in reduced or lane in whole else sharing or [lane]
    is_stencil = len(context.group.formula.reads) > 2 or (bool(reduced) and not sharing)
    if others and is_stencil and lane not in reduced and rng.random() < _SHARE_ROWS_CHANCE:
        cutter.give("width", repeats, others[-1:])  # neighbouring rows share their reads
    else:
        cutter.give("repeats", repeats, along)
    return Draft(cutter.ordered([lane]))


def _transposing(context: NestContext, threads: int, rng: random.Random) -> Draft | None:
    """Draws a nest whose reads lie across its result, or gives None if they do not.

    They pass through shared memory, so that both reading and writing coalesce.
    """
    stage, spatial = context.group.stage, context.spatial
    crossing = {
        number: axis
        for number, read in enumerate(stage.reads)
        if spatial[-1] in read.variables()
        and (axis := context.contiguous(number)) in spatial[:-1]
        and read.tensor != stage.name
    }
    if not crossing or rng.random() < _DIRECT_TRANSPOSE_CHANCE:
        return None
    cutter, lane, across = Cutter(context.sizes), spatial[-1], next(iter(crossing.values()))
    width, lanes = context.widest(lane), rng.choice([8, 16, 32])
    cutter.give("width", width, [lane])
    rest = threads // lanes * cutter.give("threads", lanes, [lane])
    cutter.give("threads", max(rest, 1), [*(a for a in spatial[:-1] if a != across), across])
    role = rng.choice(["repeats", "width"])
    cutter.give(role, max(1, rng.choice([32, 64]) // cutter.factors[across].threads), [across])
    length = cutter.factors[across].tile
    swizzle = (
        _SHORTEST_SWIZZLED_ROW <= length <= context.sizes[across]
        and length.bit_count() == 1
        and rng.random() < _TRANSPOSE_SWIZZLE_CHANCE
    )
    pad = 0 if swizzle else rng.choice([1, 1, 4])
    packs = tuple(Pack(number, 0, 1, "", pad, swizzle) for number in crossing)
    return Draft(cutter.ordered([across, lane]), packs)
