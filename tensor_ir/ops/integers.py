"""Formulas whose results are integers or booleans, with the meaning that C and ONNX give them.

The language rounds and saturates where C truncates and wraps around, and it divides only in floats.
These formulas make up the difference. A boolean is an integer that is 0 or 1.
"""

from tensor_ir.expression import Expr, call
from tensor_ir.ops.formulas import both, ceil, floor, function, less, where
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGER_RANGES

equal, differs, at_most = map(function, ("eq", "ne", "le"))
_int64, _float32 = function("int64"), function("float32")

# Each step of a division finds over 20 more bits of the quotient, so three leave it off by under 1.
DIVISION_STEPS = 3


def truth(condition: Expr) -> Expr:
    return where(condition, 1, 0)


def truncated(x: Expr) -> Expr:
    """Rounds a float towards zero."""
    return where(less(x, 0), ceil(x), floor(x))


def wrapped(x: Expr, dtype: str) -> Expr:
    """Keeps those low bits of an integer that `dtype` has room for, so that 200 becomes -56 in int8."""
    bits = 8 * DTYPE_BYTES[dtype]
    if INTEGER_RANGES[dtype][0] == 0:
        half = 1 << (bits - 1)
        return _low_bits(_int64(x) - half, bits) + half
    rough = _low_bits(_int64(x), bits)
    # Of 32 bits, float32 rounds the last few away. They are what the first result is off by.
    return rough + _low_bits(_int64(x) - rough, bits) if bits == 32 else rough


def _low_bits(x: Expr, bits: int) -> Expr:
    """Shifts the other bits out of an int64 by overflow, and shifts back in float32."""
    shift = 64 - bits
    return _int64(_float32(x * 2.0**shift) * 2.0**-shift)


def closer_quotient(a: Expr, b: Expr, quotient: Expr) -> Expr:
    """Takes one step of a division: it improves a guess of `a / b` by dividing what that leaves over."""
    return _int64(quotient) + _int64((a - _int64(quotient) * b) / b)


def truncated_quotient(a: Expr, b: Expr, near: Expr) -> Expr:
    """Gives `a / b` rounded towards zero, from an int64 that is off by less than 1."""
    overshoots = _have_opposite_signs(a, a - near * b)
    return where(overshoots, where(less(near, 0), near + 1, near - 1), near)


def floored_remainder(remainder: Expr, b: Expr) -> Expr:
    """Turns C's remainder, which has the sign of the dividend, into Python's, which has that of `b`."""
    return where(_have_opposite_signs(remainder, b), remainder + b, remainder)


def _have_opposite_signs(a: Expr, b: Expr) -> Expr:
    return call("or", both(less(a, 0), less(0, b)), both(less(0, a), less(b, 0)))
