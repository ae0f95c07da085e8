"""Division by a constant as two multiplications that give the correctly rounded quotient.

The reciprocal is split into a float and the rest, `1 / d = high + low`, and then

    x / d   becomes   fma(x, high, x * low)

The sum has about twice a float's precision before its one rounding. That can go wrong only for the
few `x` whose quotient lies next to the midpoint of two floats, and those are tried beforehand, in
exact arithmetic. Where a quotient is so small that `x * low` is subnormal, it may be off by one ULP.
"""

import functools
import math
from collections.abc import Iterator
from fractions import Fraction

from codegen.builder import Builder
from codegen.ir import Value

_PRECISION_BITS = {"float32": 24, "float64": 53}
# The sum's relative error is at most 2**(2 - 2 * bits). With `x` and `d` as whole numbers of that many
# bits, it therefore reaches a midpoint only if `x - d * midpoint` is this small.
_LARGEST_RISKY_REMAINDER = 9
_LARGEST_DIVISOR = 2.0**64  # from here on, `low` would come near the subnormal numbers


def divide_by_constant(b: Builder, x: Value, divisor: float) -> Value:
    """Emits `x / divisor`. It uses a real division where the multiplications might round wrongly."""
    if b.hardware.has_fma and (parts := reciprocal_parts(divisor, _PRECISION_BITS[x.type.scalar])):
        high, low = parts
        return b.op("fma", x, high, b.op("mul", x, low))
    return b.op("div", x, divisor)


@functools.lru_cache(maxsize=1024)
def reciprocal_parts(divisor: float, bits: int) -> tuple[float, float] | None:
    """Gives `(high, low)` for floats of so many bits, or None if the division should stay as it is.

    It stays if some quotient would come out wrong, or if the divisor is extreme or a power of two. Both
    parts have the divisor's sign, so an infinity or a zero passes through with the right one.
    """
    if not 1 / _LARGEST_DIVISOR < abs(divisor) < _LARGEST_DIVISOR:
        return None
    size = _rounded(Fraction(abs(divisor)), bits)
    high = _rounded(1 / size, bits, toward_zero=True)
    if high == 1 / size:
        return None
    low = _rounded(1 / size - high, bits)
    for x in _risky_dividends(size, bits):
        if _rounded(x * high + _rounded(x * low, bits), bits) != _rounded(x / size, bits):
            return None
    return math.copysign(high, divisor), math.copysign(low, divisor)


def _risky_dividends(divisor: Fraction, bits: int) -> Iterator[Fraction]:
    """Yields every significand whose quotient is very near a midpoint, and a few more.

    A midpoint is an odd number of `bits + 1` bits. The dividend, shifted left, equals the divisor
    times that midpoint plus a small remainder, which fixes the midpoint modulo the shift.
    """
    lowest_bit = divisor.numerator & -divisor.numerator
    odd = divisor.numerator // lowest_bit
    shift = 2 ** odd.bit_length()
    for remainder in range(-_LARGEST_RISKY_REMAINDER, _LARGEST_RISKY_REMAINDER + 1, 2):
        if abs(remainder) * 2**bits <= _LARGEST_RISKY_REMAINDER * odd:
            first = -remainder * pow(odd, -1, shift) % shift
            for midpoint in range(2**bits + first, 2 ** (bits + 1), shift):
                yield _rounded(Fraction(odd * midpoint + remainder), bits)


def _rounded(value: Fraction, bits: int, toward_zero: bool = False) -> Fraction:
    """Rounds a positive number to so many significant bits, by default to nearest even."""
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    if value >= Fraction(2) ** exponent:
        exponent += 1
    unit = Fraction(2) ** (exponent - bits)
    return (math.floor(value / unit) if toward_zero else round(value / unit)) * unit
