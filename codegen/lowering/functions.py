"""Emits the language's functions as vector code, within a few ULP and right at infinities and NaN.

LLVM would turn `llvm.exp` on a vector into one C library call a lane, so these are polynomials. Most
reduce the argument to a small range, evaluate a polynomial there, and undo the reduction.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple, cast

from codegen.builder import Builder
from codegen.ir import INDEX, Literal, Value
from codegen.lowering.conversions import widened
from codegen.lowering.dots import dot
from tensor_ir.expression import HALVED, NIBBLE, NIBBLES, QUOTIENT, SHIFTED, SIGNED_NIBBLE, WIDENED
from tensor_ir.instructions.table import CPU_INSTRUCTIONS, NIBBLE_BITS, NIBBLES_PER_WORD

_LN2 = Fraction("0.6931471805599453094172321214581765680755001343602552541206800094933936")
_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539082")

_SUBNORMAL_SHIFT = 64  # any subnormal number is normal once it is multiplied by 2 to this power
LARGEST_MULTIPLIED_EXPONENT = 2**53  # every float beyond this is an even whole number


class _Format(NamedTuple):
    """A format has the bit layout of one float dtype, and the polynomials that reach its precision."""

    integer: str  # the scalar of the same width
    mantissa_bits: int
    bias: int
    exp_terms: int  # how many terms of each Taylor series reach full precision
    log_terms: int
    sin_terms: int
    exp_near: tuple[float, ...]  # exp(r) up to log(2) / 2: a minimax fit, or the series
    erf_near: tuple[float, ...]  # erf(x) / x in powers of x*x, below 1: a Chebyshev fit
    erf_far: tuple[float, ...]  # log(erfc(x)) in powers of x - 1: least squares weighted by erfc
    erf_flat: float  # from here on erf rounds to 1

    @property
    def rounder(self) -> float:
        """The number whose addition rounds a value to a whole one, which is left in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits


# fmt: off
_FORMATS = {
    "float32": _Format(
        "int32", 23, 127, 8, 5, 5,
        (1.0, 0.9999997054340338, 0.4999914614809727, 0.16667640065571587,
         0.04189839014459644, 0.00829022930077257),
        (1.1283791658483509, -0.37612626666720334, 0.11283594715160218, -0.026854212010626412,
         0.005189087423433974, -0.000801686428716587, 7.875875062685488e-05),
        (-1.8496056062579234, -2.6389587111366177, -0.8432248459395804, -0.041033649373869815,
         0.009036381322699998, -0.0011548762956325276),
        4.0,
    ),
    "float64": _Format(
        "int64", 52, 1023, 14, 11, 9,
        tuple(1 / math.factorial(k) for k in range(14)),
        (1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
         0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707,
         -1.492473690741966e-05, 1.6447424703317362e-06, -1.6208483801871705e-07,
         1.3720064546777686e-08, -7.795898827002142e-10),
        (-1.8496055099332485, -2.638967514234718, -0.8431072563625377, -0.04156109796008069,
         0.010033824487107112, -0.0019778968635633092, 0.00023729884094834199,
         2.6344569140522587e-05, -2.7291927307357773e-05, 9.800141301190635e-06,
         -2.2618741717055576e-06, 3.00778069622876e-07, 6.333587612819758e-09,
         -1.3387189060560062e-08, 3.111795251498792e-09, -3.526630544001113e-10,
         1.689635903442928e-11),
        6.0,
    ),
}
# fmt: on


def apply_function(b: Builder, function: str, arguments: Sequence[Value]) -> Value:
    """Emits a function of the language, as one operation of the IR or as several."""
    if not arguments[0].type.is_float and function in ("neg", "abs"):
        negated = b.op("sub", 0, arguments[0])
        return negated if function == "neg" else b.op("max", arguments[0], negated)
    if function in CPU_INSTRUCTIONS:
        return dot(b, function, arguments)
    if function in _COMPOSED:
        return _COMPOSED[function](b, *arguments)
    return b.op("select" if function == "where" else function, *arguments)


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The constant coefficient comes first."""
    result: Value = Literal(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = b.op("fma", result, x, coefficient)
    return result


def _at_least(b: Builder, x: Value, bound: Value | float) -> Value:
    """Gives the larger of the two, in a form that is one instruction on x86. A NaN in `x` comes through."""
    return b.op("select", b.op("lt", x, bound), bound, x)


def _at_most(b: Builder, x: Value, bound: Value | float) -> Value:
    return b.op("select", b.op("lt", bound, x), bound, x)


def _extreme(pick: Callable[[Builder, Value, Value], Value]) -> Callable[..., Value]:
    """Makes `maximum` or `minimum` from `pick`, so that a NaN in either argument comes through."""

    def function(b: Builder, x: Value, y: Value) -> Value:
        if x is y and not x.type.is_float:  # C compilers warn of an integer compared with itself
            return x
        if isinstance(x, Literal):
            x, y = y, x
        picked = pick(b, x, y)
        may_be_nan = y.type.is_float and not isinstance(y, Literal)
        return b.op("select", b.op("ne", y, y), y, picked) if may_be_nan else picked

    return function


def _parts(constant: Fraction, count: int, bits: int) -> list[float]:
    """Splits a constant so that a small whole number times any part but the last is exact."""
    parts = []
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(constant)
        parts.append(math.ldexp(round(math.ldexp(mantissa, bits)), exponent - bits))
        constant -= Fraction(parts[-1])
    return [*parts, float(constant)]


def _reduced(
    b: Builder, x: Value, period: Fraction, parts: int, bias: int = 0
) -> tuple[Value, Value]:
    """Writes `x` as `n * period + r` with a whole `n` and a small `r`, and gives `(r, bits)`.

    The low end of the integer `bits` holds `n + bias`. The period is taken off in so many `parts`, to
    keep `r` accurate.
    """
    form = _FORMATS[x.type.scalar]
    shifted = b.op("fma", x, float(1 / period), form.rounder + bias)
    n = b.op("sub", shifted, form.rounder + bias)
    for part in _parts(period, parts, (form.mantissa_bits + 1) // 2):
        x = b.op("fma", n, -part, x)
    return x, b.bitcast(shifted, form.integer)


def _power_of_two(b: Builder, biased: Value, scalar: str) -> Value:
    """Gives the float whose exponent field is the low end of `biased`."""
    return b.bitcast(b.op("shl", biased, _FORMATS[scalar].mantissa_bits), scalar)


def _exp_factors(b: Builder, x: Value) -> tuple[Value, Value]:
    """Gives `2 exp(r)` and `2**(n-1)`, whose product is `exp(x)` for `x = n log 2 + r`.

    Halving the scale keeps it finite up to the largest result.
    """
    form = _FORMATS[x.type.scalar]
    r, bits = _reduced(b, x, _LN2, 2, form.bias - 1)
    doubled = polynomial(b, r, [2 * coefficient for coefficient in form.exp_near])
    return doubled, _power_of_two(b, bits, x.type.scalar)


def _in_range_of_exp(b: Builder, x: Value) -> Value:
    """Clamps `x` to the range that `_exp_factors` can take. Its ends give zero and infinity."""
    bias = _FORMATS[x.type.scalar].bias
    lowest, highest = (1 - bias) * float(_LN2), (bias + 1.25) * float(_LN2)
    return _at_most(b, _at_least(b, x, lowest), highest)


def _exp(b: Builder, x: Value) -> Value:
    """Emits `exp(x)`. Results at the edge of the subnormal range, and below, come out as zero."""
    return b.op("mul", *_exp_factors(b, _in_range_of_exp(b, x)))


def _sigmoid(b: Builder, x: Value) -> Value:
    decay = _exp_factors(b, _in_range_of_exp(b, b.op("neg", x)))
    return b.op("div", 1.0, b.op("fma", *decay, 1.0))


def _tanh(b: Builder, x: Value) -> Value:
    """Emits `tanh(x)` from `e / (e + 2)` with `e = expm1(2|x|)`, which loses nothing near zero."""
    form = _FORMATS[x.type.scalar]
    doubled = _at_most(b, b.op("mul", b.op("abs", x), 2.0), float(form.mantissa_bits))
    r, bits = _reduced(b, doubled, _LN2, 2, form.bias)
    rest = polynomial(b, r, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    small = b.op("fma", b.op("mul", r, r), rest, r)
    scale = _power_of_two(b, bits, x.type.scalar)
    e = b.op("fma", scale, small, b.op("sub", scale, 1.0))
    return b.op("copysign", b.op("div", e, b.op("add", e, 2.0)), x)


def _erf(b: Builder, x: Value) -> Value:
    """Emits `erf(x)` as a polynomial where `|x|` is below 1, and from `1 - exp(polynomial)` elsewhere."""
    form = _FORMATS[x.type.scalar]
    size = _at_most(b, b.op("abs", x), form.erf_flat)
    near = b.op("mul", size, polynomial(b, b.op("mul", size, size), form.erf_near))
    tail, scale = _exp_factors(b, polynomial(b, b.op("sub", size, 1.0), form.erf_far))
    far = b.op("fma", b.op("neg", tail), scale, 1.0)
    chosen = b.op("select", b.op("lt", size, 1.0), near, far)
    return b.op("copysign", chosen, x)


def _log(b: Builder, x: Value) -> Value:
    """Emits `log(x)` as `e log 2 + 2 atanh((m - 1) / (m + 1))`, for `x = m * 2**e` with `m` near 1."""
    scalar = x.type.scalar
    form = _FORMATS[scalar]
    subnormal = b.op("lt", x, 2.0 ** (1 - form.bias))
    bits = b.bitcast(
        b.op("select", subnormal, b.op("mul", x, 2.0**_SUBNORMAL_SHIFT), x), form.integer
    )
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**form.mantissa_bits)  # as bits
    exponent = b.op("shr", b.op("sub", bits, root_half), form.mantissa_bits)
    m = b.bitcast(b.op("sub", bits, b.op("shl", exponent, form.mantissa_bits)), scalar)
    e = b.convert(exponent, scalar)
    e = b.op("select", subnormal, b.op("sub", e, float(_SUBNORMAL_SHIFT)), e)
    s = b.op("div", b.op("sub", m, 1.0), b.op("add", m, 1.0))
    series = polynomial(b, b.op("mul", s, s), [2 / (2 * k + 1) for k in range(form.log_terms)])
    high, low = _parts(_LN2, 2, (form.mantissa_bits + 1) // 2)
    usual = b.op("fma", e, high, b.op("fma", s, series, b.op("mul", e, low)))
    negative = b.op("select", b.op("lt", x, 0.0), math.nan, x)
    special = b.op("select", b.op("eq", x, 0.0), -math.inf, negative)
    return b.op("select", b.op("and", b.op("lt", 0.0, x), b.op("lt", x, math.inf)), usual, special)


def _sine(name: str, quarter_turns: int) -> Callable[..., Value]:
    """Makes the function `sin(x + quarter_turns * pi / 2)`, which the C library calls `name`."""

    def near_zero(b: Builder, x: Value) -> Value:
        form = _FORMATS[x.type.scalar]
        r, quadrant = _reduced(b, x, _HALF_PI, 4, quarter_turns)
        square = b.op("mul", r, r)
        series = [(-1) ** (k // 2) / math.factorial(k) for k in range(2 * form.sin_terms + 1)]
        sine = b.op("fma", b.op("mul", r, square), polynomial(b, square, series[3::2]), r)
        cosine = polynomial(b, square, series[0::2])
        value = b.op("select", b.op("eq", b.op("and", quadrant, 1), 0), sine, cosine)
        return b.op("select", b.op("eq", b.op("and", quadrant, 2), 0), value, b.op("neg", value))

    def function(b: Builder, x: Value) -> Value:
        # Past this the reduction is no longer exact, and the C library takes the whole vector.
        exact_to = 2.0 ** (_FORMATS[x.type.scalar].mantissa_bits // 2)
        far = b.any_lane(b.op("lt", exact_to, b.op("abs", x)))
        return b.branch(far, lambda: [b.op(name, x)], lambda: [near_zero(b, x)])[0]

    return function


def _power(b: Builder, x: Value, exponent: Value) -> Value:
    """Raises `x` to a constant power.

    A whole or half exponent becomes repeated squaring and a square root, so `x ** 2.5` is `sqrt(x) * (x
    * x)`. Any other becomes `exp(log(x) * exponent)`.
    """
    assert isinstance(exponent, Literal) and isinstance(exponent.value, float)
    size = abs(exponent.value)
    if not size.is_integer() and size != 0.5:
        # As in C's pow, -inf and -0 lose their sign. NumPy and PyTorch take a power of 1/2 as sqrt.
        is_end = b.op("or", b.op("eq", x, -math.inf), b.op("eq", x, 0.0))
        x = b.op("select", is_end, b.op("abs", x), x)
    if not (2 * size).is_integer() or size > LARGEST_MULTIPLIED_EXPONENT:
        base = b.op("abs", x) if size.is_integer() else x  # so large a whole number is even
        return _exp(b, b.op("mul", _log(b, base), exponent))
    factors = [] if size.is_integer() else [b.op("sqrt", x)]
    for bit in range(int(size).bit_length()):
        if bit > 0:
            x = b.op("mul", x, x)
        if int(size) & (1 << bit):
            factors.append(x)
    result = factors[0] if factors else Literal(x.type, 1.0)
    for factor in factors[1:]:
        result = b.op("mul", result, factor)
    return b.op("div", 1.0, result) if exponent.value < 0 else result


def _position(b: Builder, index: Value, extent: Value) -> Value:
    """Counts a negative index from the end of its dimension, and clamps one that is out of range."""
    size = Literal(INDEX, int(cast(float, extent.value))) if isinstance(extent, Literal) else extent
    forwards = b.op("select", b.op("lt", index, 0), b.op("add", index, size), index)
    return b.op("min", b.op("max", forwards, 0), b.op("sub", size, 1))


def _nibble_shift(b: Builder, number: Value) -> Value:
    """Gives where in a word a nibble starts. Numbers go round, so that every one has a result."""
    if isinstance(number, Literal):
        return Literal(number.type, int(cast(float, number.value)) % NIBBLES_PER_WORD * NIBBLE_BITS)
    return b.op("mul", b.op("and", number, NIBBLES_PER_WORD - 1), NIBBLE_BITS)


def _nibbles(
    b: Builder, word: Value, number: Value, mask: Value | int = 2**NIBBLE_BITS - 1
) -> Value:
    shift = _nibble_shift(b, number)
    if isinstance(word, Literal) and isinstance(shift, Literal) and isinstance(mask, Literal):
        bits, places, kept = (int(cast(float, each.value)) for each in (word, shift, mask))
        return Literal(word.type, bits >> places & kept)
    return b.op("and", b.op("shr", word, shift), mask)


def _signed_nibble(b: Builder, word: Value, number: Value) -> Value:
    top = (NIBBLES_PER_WORD - 1) * NIBBLE_BITS
    return b.op("shr", b.op("shl", word, b.op("sub", top, _nibble_shift(b, number))), top)


_COMPOSED: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "sin": _sine("sin", 0),
    "cos": _sine("cos", 1),
    "pow": _power,
    "position": _position,
    SHIFTED: lambda b, x, bits: b.op("shr", x, bits),
    HALVED: lambda b, x: b.convert(x, "int16"),
    QUOTIENT: lambda b, x, by: b.op("div", x, by),
    **{name: partial(widened, dtype=dtype, float_dtype="") for dtype, name in WIDENED.items()},
    NIBBLE: _nibbles,
    NIBBLES: _nibbles,
    SIGNED_NIBBLE: _signed_nibble,
    "maximum": _extreme(_at_least),
    "minimum": _extreme(_at_most),
    "relu": lambda b, x: _at_least(b, x, 0.0),
    "rsqrt": lambda b, x: b.op("div", 1.0, b.op("sqrt", x)),
    "sigmoid": _sigmoid,
}
