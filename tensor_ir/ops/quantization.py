"""Quantized numbers. Each stands for `(q - zero) * scale`, where `q` and the zero point are integers."""

import math
from functools import reduce

from tensor_ir.expression import NIBBLE, Expr, IndexValue, call
from tensor_ir.index import Index
from tensor_ir.ops.formulas import both, function, is_at_most, is_below, maximum, minimum, where
from tensor_ir.ops.operands import At, Operand
from tilewright_runtime.sizes import most
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGER_RANGES

NIBBLES_PER_BYTE = 2
MIDDLE_NIBBLE = 8  # the zero point of 4-bit weights that state none
SMALL_WEIGHT = 64  # quantizers keep within this, if asked, so that AVX2 can multiply bytes
_BEYOND_16_BITS = 2.0**17  # no zero point brings a number this large back into 16 bits


def rounded(scaled: Expr, dtype: str, zero: Expr | None = None) -> Expr:
    """Quantizes a number that has been divided by its scale. It rounds to even, and saturates."""
    if zero is None:
        return function(dtype)(scaled)
    if DTYPE_BYTES[dtype] == 1:
        return function(dtype)(function("int16")(scaled) + zero)
    bounded = minimum(maximum(scaled, -_BEYOND_16_BITS), _BEYOND_16_BITS)
    return function(dtype)(function("int32")(bounded) + zero)


def fits_int32(terms: int, *dtypes: str) -> bool:
    """Says whether no sum of so many products can overflow, whatever their zero points are."""
    widths = (greatest - least for least, greatest in map(INTEGER_RANGES.__getitem__, dtypes))
    return most(terms) * math.prod(widths) <= INTEGER_RANGES["int32"][1]


def small(weight: Expr) -> Expr:
    """Clamps a weight to the reduced range, from which a kernel can prove that nothing saturates."""
    return minimum(maximum(weight, -SMALL_WEIGHT), SMALL_WEIGHT)


def centred(q: Operand, zero: Operand | None) -> Operand:
    """Gives `q - zero`, where the zero points have its shape. Its padding is 0 after the subtraction."""

    def read(at: At, fill: float | None = None) -> Expr:
        assert zero is not None
        if fill is None:
            return q.read(at) - zero.read(at)
        # An axis by itself is always inside, so only windows are tested.
        windows = ((i, size) for i, size in zip(at, q.shape, strict=True) if not i.variable)
        tests = [t for i, size in windows for t in (is_at_most(Index(), i), is_below(i, size))]
        difference = q.read(at, fill) - zero.read(at)
        return where(reduce(both, tests), difference, fill) if tests else difference

    return q if zero is None else Operand(q.shape, read)


def unpacked(packed: Operand) -> Operand:
    """Gives the 4-bit numbers of which each byte along the last dimension holds two, the low one first."""

    def read(at: At, _: float | None = None) -> Expr:
        *row, place = at
        byte = packed.read([*row, place // NIBBLES_PER_BYTE])
        number = place % NIBBLES_PER_BYTE
        return call(NIBBLE, byte, IndexValue(number) if number.terms else number.offset)

    return Operand((*packed.shape[:-1], NIBBLES_PER_BYTE * packed.shape[-1]), read)
