"""Draws the drafts of products on tensor cores, in which each warp holds a few fragments.

A list that is given to `rng.choice` holds the sizes worth trying, and a repeated entry is likelier.
"""

import random

from search_space.gpu.context import NestContext
from search_space.gpu.factors import Cutter, Draft
from tensor_ir.plan.gpu.tile import MATRIX_COLUMNS, MATRIX_DEPTHS, MATRIX_ROWS
from tensor_ir.schedule import Pack
from tensor_ir.targets.gpu import ACCESS_BYTES, WARP_THREADS
from tilewright_runtime.tensors import DTYPE_BYTES

_MOST_COLUMN_FRAGMENTS = 8
_SWIZZLE_CHANCE = 0.5
_TRANSPOSED_PAD = 8  # elements after each row of a panel that lies across the reduced axis

# For a pair of products, of which the second takes over the registers of the first.
_MOST_TAKING_WARPS = 8
_MOST_RESULT_FRAGMENTS = 32  # of a warp, which take 128 registers of each thread
_MOST_WHOLE_STEPS = 16  # a first product with no more instructions in a row is not cut into chunks


def sample_on_tensor_cores(context: NestContext, threads: int, rng: random.Random) -> Draft:
    """Draws a product whose two operands pass through shared memory."""
    (cutter, matrix), (rows, columns) = _instruction(context), context.sides.values()
    copies = rng.choice([1, 2, 2, 4, 4])
    cutter.give("repeats", copies, rows)
    cutter.give("repeats", min(_MOST_COLUMN_FRAGMENTS, copies * rng.choice([1, 2, 2, 4])), columns)
    cutter.share_warps(threads, rows, columns, rng)
    cutter.give("repeats", rng.choice([1, 2, 2, 4]), matrix[-1:])
    return _with_packs(context, cutter, matrix, rng.choice([1, 2, 3, 3, 4]), rng)


def sample_taking(context: NestContext, threads: int, rng: random.Random) -> Draft:
    """Draws a product that takes its row operand from registers. Each warp holds whole rows."""
    (cutter, matrix), (rows, columns) = _instruction(context), context.sides.values()
    spare = cutter.give("repeats", _MOST_RESULT_FRAGMENTS, columns)
    cutter.give("repeats", min(spare, rng.choice([1, 2])), rows)
    cutter.give("warps", min(threads // WARP_THREADS, _MOST_TAKING_WARPS), rows)
    cutter.give("repeats", rng.choice([2, 4, 4, 8]), matrix[-1:])
    draft = _with_packs(context, cutter, matrix, rng.choice([2, 2, 2, 3]), rng)
    taken, _ = context.sides
    return Draft(draft.factors, tuple(pack for pack in draft.packs if pack.read != taken), matrix)


def sample_giving(context: NestContext, rng: random.Random) -> Draft:
    """Draws the reduction and the packs of a product that hands its result over. The rest follows."""
    cutter, matrix = _instruction(context)
    is_short = cutter.left[matrix[-1]] <= _MOST_WHOLE_STEPS
    cutter.give("repeats", _MOST_WHOLE_STEPS if is_short else rng.choice([2, 4]), matrix[-1:])
    return _with_packs(context, cutter, matrix, rng.choice([2, 3]), rng)


def _instruction(context: NestContext) -> tuple[Cutter, tuple[str, ...]]:
    """Chooses the three axes of the instruction, and gives them with a cutter that has cut it out."""
    cutter, sizes = Cutter(context.sizes), context.sizes
    shape = MATRIX_ROWS, MATRIX_COLUMNS, MATRIX_DEPTHS[str(context.matrix_dtype)]
    matrix = []
    for axes, size in zip((*context.sides.values(), context.reduced), shape, strict=True):
        filled = {axis: min(sizes[axis], size) for axis in reversed(axes)}
        matrix.append(max(filled, key=filled.__getitem__))
        cutter.give("width", size, matrix[-1:], exactly=True)
    return cutter, tuple(matrix)


def _with_packs(
    context: NestContext, cutter: Cutter, matrix: tuple[str, ...], buffers: int, rng: random.Random
) -> Draft:
    """Gives the draft with a pack of each operand, which is padded or swizzled against bank conflicts."""
    (*owns, inner), dtype, packs = matrix, str(context.matrix_dtype), []
    for number, own in zip(context.sides, owns, strict=True):
        along = own if context.contiguous(number) == own and dtype != "int8" else inner
        length = cutter.factors[along].tile
        can_swizzle = length <= context.sizes[along] and length.bit_count() == 1
        if can_swizzle and rng.random() < _SWIZZLE_CHANCE:
            packs.append(Pack(number, 0, buffers, along, swizzle=True))
        else:
            pad = _TRANSPOSED_PAD if along == own else ACCESS_BYTES // DTYPE_BYTES[dtype]
            packs.append(Pack(number, 0, buffers, along, pad))
    rows, columns = context.sides.values()
    return Draft(cutter.ordered(rows + columns), tuple(sorted(packs)), matrix)
