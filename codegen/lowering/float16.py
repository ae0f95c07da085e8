"""Converts to and from float16 in integer arithmetic, for an x86 processor without F16C.

LLVM would call a function of the C compiler's support library for each lane, which a Python process
need not have.
"""

from codegen.builder import Builder
from codegen.ir import Value

_FLOAT32_MANTISSA_BITS = 23
_DROPPED_BITS = _FLOAT32_MANTISSA_BITS - 10  # of the mantissa, between float32 and float16
_BIAS_GAP = 127 - 15  # of the exponent
_SIGN, _MAGNITUDE, _INFINITY, _NAN = 0x8000, 0x7FFF, 0x7C00, 0x7E00  # as bits of a float16
_SMALLEST_NORMAL_BITS = 0x0400
_SMALLEST_NORMAL, _SMALLEST_SUBNORMAL = 2.0**-14, 2.0**-24
_FLOAT32_INFINITY, _FLOAT32_HALF = 0x7F800000, 0x3F000000


def from_float16_bits(b: Builder, value: Value) -> Value:
    """Gives the float32 that equals a float16."""
    bits = b.convert(b.bitcast(value, "int16"), "int32")
    size = b.op("and", bits, _MAGNITUDE)
    moved = b.op("shl", size, _DROPPED_BITS)
    normal = b.op("add", moved, _BIAS_GAP << _FLOAT32_MANTISSA_BITS)
    special = b.op("add", moved, _FLOAT32_INFINITY - (_INFINITY << _DROPPED_BITS))
    large = b.bitcast(b.op("select", b.op("lt", size, _INFINITY), normal, special), "float32")
    subnormal = b.op("mul", b.convert(size, "float32"), _SMALLEST_SUBNORMAL)
    result = b.op("select", b.op("lt", size, _SMALLEST_NORMAL_BITS), subnormal, large)
    return b.op("select", b.op("lt", bits, 0), b.op("neg", result), result)


def to_float16_bits(b: Builder, value: Value) -> Value:
    """Gives the float16 nearest to a float32, and the even one on a tie."""
    size = b.op("abs", value)
    bits = b.bitcast(size, "int32")
    is_odd = b.op("and", b.op("shr", bits, _DROPPED_BITS), 1)
    nearly_half = (1 << (_DROPPED_BITS - 1)) - 1
    rounded = b.op(
        "add", b.op("add", bits, nearly_half - (_BIAS_GAP << _FLOAT32_MANTISSA_BITS)), is_odd
    )
    normal = b.op("min", b.op("shr", rounded, _DROPPED_BITS), _INFINITY)
    # The floats just above 0.5 lie one float16 subnormal apart, so this add does the rounding.
    subnormal = b.op("sub", b.bitcast(b.op("add", size, 0.5), "int32"), _FLOAT32_HALF)
    result = b.op("select", b.op("lt", size, _SMALLEST_NORMAL), subnormal, normal)
    result = b.op("select", b.op("ne", value, value), _NAN, result)
    sign = b.op("and", b.op("shr", b.bitcast(value, "int32"), 16), _SIGN)
    return b.bitcast(b.convert(b.op("add", result, sign), "int16"), "float16")
