"""Does arithmetic on float64 values, and tracks how far a correct kernel can be from each.

A fixed tolerance is too tight after cancellation and too loose elsewhere. Here every operation
passes on its operands' errors and adds its own rounding, so each output element gets its own
tolerance. An infinite error means that rounding decides the value, as at a step of `floor`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from measure.reference.functions import FUNCTIONS
from measure.reference.grids import Array, contract
from tensor_ir.expression import CASTS, COMPARISONS, NIBBLE

EXACT = np.zeros(())  # the error of a value that has none; it is recognised by identity
_FUNCTION_ULPS = 4  # that a math function such as exp may be off by
_UNDERFLOW_TINIES = 4  # the absolute error of any rounded result, in smallest normal numbers
_SHORT_SUM_TERMS = 512  # a sum of up to this many is allowed the worst case of rounding
_TF32_EPS = 2.0**-10
_HALF_EPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_HALF_SMALLEST_SUBNORMAL = {"float16": 2.0**-24, "bfloat16": 2.0**-133}
WINOGRAD_ULPS = 16  # of the largest sum of magnitudes
_NIBBLE_ULPS = 16  # likewise, where the zero point of 4-bit weights is taken off after their sum
# A tensor core cuts each product off one or two bits below the running sum's last place, and cuts the
# new sum off too. On average a term loses a third of that place at most, which Expectation's slack covers.
_TRUNCATED_ULPS = 0.25
_WALK_DEVIATIONS = 4  # each rounding is uniform, so this is at least 7 standard deviations
_DOUBTFUL_INTEGER = 0.25  # with a smaller error, an integer cannot be another one in a kernel
_UNROUNDED = ("neg", "abs", "relu", "maximum", "minimum")  # these add no error of their own


class Bounded(NamedTuple):
    """A bounded value is the reference's values, and how far from each a correct kernel may be."""

    value: Array
    error: Array = EXACT
    integral: bool = False  # exact whole numbers, whose sums and products are exact too


class Sums(NamedTuple):
    """A part of a sum, before the rounding of its additions is counted."""

    value: Array
    error: Array
    magnitude: Array  # the sum of the terms' absolute values
    integral: bool


class Arithmetic:
    """Applies operations to bounded values, for a kernel that computes in `dtype`.

    `tf32`, `winograd`, `nibbles` and `tensor_cores` each widen the bounds of sums of products, for a kernel
    that may use them. So does `weights_dtype`, for one that rounds the weights of a softmax to it.
    `worst_case_sums` is for inputs whose roundings may not cancel.
    """

    def __init__(
        self,
        dtype: str,
        worst_case_sums: bool = False,
        has_integers: bool = False,
        tf32: bool = False,
        winograd: bool = False,
        nibbles: bool = False,
        tensor_cores: bool = False,
        weights_dtype: str | None = None,
    ) -> None:
        self._weights_dtype, self._may_offset_nibbles = weights_dtype, nibbles
        self._may_use_winograd, self._may_use_tensor_cores = winograd, tensor_cores
        self._may_use_tf32 = tf32 and dtype == "float32"
        info = np.finfo(dtype)
        self._dtype, self._worst_case_sums = np.dtype(dtype), worst_case_sums
        self._eps, self._tiny, self._largest = float(info.eps), float(info.tiny), float(info.max)
        if has_integers:  # int32 arithmetic wraps around, so nothing is expected of larger values
            self._largest = 2.0**32
        self._exact = min(2 / self._eps, self._largest / 2 - 1)  # whole numbers up to here

    def number(self, value: Array) -> Bounded:
        """Bounds a constant or an index value, which the kernel holds in its own dtype."""
        held = value.astype(self._dtype)
        if np.array_equal(held, value):
            is_whole = bool(np.all(np.isfinite(value) & (value == np.floor(value))))
            return Bounded(value, EXACT, is_whole)
        return Bounded(value, np.where(held == value, 0, np.abs(held - value)))

    def apply(self, function: str, operands: Sequence[Bounded]) -> Bounded:
        """Applies one function of the language, and bounds its result.

        A comparison's error is 1 where rounding may decide it, and a choice by it is then
        unbounded.
        """
        if function == "bool":
            zero, one = (self.number(np.array(number)) for number in (0.0, 1.0))
            return self.apply("where", [self.apply("ne", [operands[0], zero]), one, zero])
        value = np.asarray(FUNCTIONS[function](*(operand.value for operand in operands)))
        first, last = operands[0], operands[-1]
        if function == "where":
            error = np.where(first.value, operands[1].error, last.error)
            integral = operands[1].integral and last.integral and first.error is EXACT
            return Bounded(value, np.where(first.error > 0, np.inf, error), integral)
        if function in COMPARISONS:
            if first.error is EXACT and last.error is EXACT:
                return Bounded(value)
            slack = 2 * (first.error + last.error)
            close = (slack > 0) & (np.abs(first.value - last.value) <= slack) | np.isinf(slack)
            return Bounded(value, close.astype(float))
        integral = all(operand.integral for operand in operands)
        if (
            function == NIBBLE
        ):  # its operands are integers, so an error under a half changes nothing
            is_doubtful = first.error + last.error >= _DOUBTFUL_INTEGER
            if is_doubtful.any():
                return Bounded(value, np.where(is_doubtful, np.inf, np.zeros_like(value)))
            return Bounded(value, EXACT, True)
        if function in _UNROUNDED or value.dtype == bool:
            error = (
                first.error if last.error is first.error else np.maximum(first.error, last.error)
            )
            return Bounded(value, error, integral)
        is_repeated_product = function == "pow" and last.value >= 0
        keeps_whole = function in ("add", "sub", "mul", "floor") or is_repeated_product
        if integral and keeps_whole and np.abs(value).max() <= self._exact:
            return Bounded(value, EXACT, True)
        if function in ("add", "sub"):
            error = first.error + last.error
            return self._rounded(value, error, 1, lambda: np.isinf(error))
        if function == "mul":
            return self._product(value, first, last)
        if function == "div":
            return self._product(value, first, self.apply("pow", [last, Bounded(np.array(-1.0))]))
        return self._function(function, value, operands)

    def _product(self, value: Array, a: Bounded, b: Bounded) -> Bounded:
        """Bounds `value`, which is the product of `a` and `b`."""
        error = EXACT if a.error is EXACT else a.error * np.abs(b.value)
        if b.error is not EXACT:
            error = error + b.error * (np.abs(a.value) + a.error)
        return self._rounded(value, error, 1, lambda: _may_be_zero(a) | _may_be_zero(b))

    def _function(self, function: str, value: Array, operands: Sequence[Bounded]) -> Bounded:
        """Bounds `value`, which is a math function of the first operand.

        It tries both ends of that operand's range, which needs no table of derivatives.
        """
        x, others = operands[0], [operand.value for operand in operands[1:]]
        error = EXACT
        if x.error is not EXACT:
            for end in (x.value - 2 * x.error, x.value + 2 * x.error):
                moved = FUNCTIONS[function](end, *others)
                same = (moved == value) | (np.isnan(moved) & np.isnan(value))
                error = np.maximum(error, np.where(same, 0, np.abs(moved - value) / 2))
            unbounded = np.isinf(x.error) | np.isnan(error)
            if function == "pow" and others[0] < 0:
                unbounded |= _may_be_zero(x)
            if function in ("sin", "cos"):
                error = x.error
            error = np.where(unbounded, np.inf, error)
        ulps: Array | float = 0 if function == "floor" or function in CASTS else _FUNCTION_ULPS
        if function == "pow":  # by repeated products, or as exp(c * log(x))
            ulps = ulps + np.abs(others[0]) + 4 * np.abs(np.log(np.abs(value) + self._tiny))
        elif function == "exp" and x.integral:  # a GPU may round even a whole difference again
            ulps = ulps + np.abs(x.value)
        elif function in ("sin", "cos"):  # reducing the argument leaves an absolute error
            error = error + self._eps**1.5 * np.abs(x.value)
        return self._rounded(value, error, ulps, lambda: error > 0)

    def _rounded(
        self, value: Array, error: Array, ulps: Array | float, doubtful: Callable[[], Array]
    ) -> Bounded:
        """Adds `ulps` of rounding to an error, and makes it infinite where the kernel may overflow.

        An infinity or a NaN is expected exactly, except where `doubtful` says that it might not be
        one in the kernel.
        """
        size = np.abs(value)
        error = error + size * (ulps * self._eps) + _UNDERFLOW_TINIES * self._tiny
        if not (size.max() < self._largest / 2 and error.max() < np.inf):
            error = np.where((size < self._largest / 2) & ~np.isnan(error), error, np.inf)
            error = np.where(np.isfinite(value) | doubtful(), error, 0)
        return Bounded(value, error)

    def sums(self, terms: Sequence[Bounded], rank: int, kept: int, repeats: int) -> Sums:
        """Sums the product of `terms` over all but the first `kept` of `rank` dimensions.

        Each product counts `repeats` times, for the reduced axes that no term depends on.
        """
        values = [np.asarray(term.value, np.float64) for term in terms]
        sizes = [np.abs(value) for value in values]
        error = EXACT
        for number, term in enumerate(terms):
            if term.error is not EXACT:
                errors = np.broadcast_to(
                    term.error, np.broadcast_shapes(term.error.shape, term.value.shape)
                )
                others = [sizes[n] + terms[n].error for n in range(len(terms)) if n != number]
                error = error + contract([errors, *others], rank, kept)
        value, magnitude = contract(values, rank, kept), contract(sizes, rank, kept)
        if not np.isfinite(magnitude).all():  # whether inf * 0 or inf - inf arises depends on order
            certain = len(terms) == 1 and np.isfinite(terms[0].error).all()
            error = np.where(np.isfinite(magnitude) | certain, error, np.inf)
        integral = all(term.integral for term in terms)
        if len(terms) > 1 and any(term.error is not EXACT for term in terms):
            error = error + self._rounded_weights_error(value, sizes, rank, kept)
        is_rounded = self._may_use_tf32 and len(terms) > 1
        if is_rounded and not (integral and all(size.max() <= 2 / _TF32_EPS for size in sizes)):
            error, integral = error + _TF32_EPS * magnitude, False  # half of it from each factor
        if self._may_use_winograd and len(terms) > 1:  # an output's error comes from its whole tile
            error, integral = error + WINOGRAD_ULPS * self._eps * magnitude.max(), False
        if self._may_offset_nibbles and len(terms) > 1 and not integral:
            error = error + _NIBBLE_ULPS * self._eps * magnitude.max()
        return Sums(value * repeats, error * repeats, magnitude * repeats, integral)

    def _rounded_weights_error(
        self, value: Array, sizes: list[Array], rank: int, kept: int
    ) -> Array:
        """Bounds what rounding each weight to half precision does to a sum of products.

        Equal weights round alike, which scales the sum. The other roundings are independent, and add
        up as a random walk. The worst case would hide whole missing terms.
        """
        if not self._weights_dtype:
            return EXACT
        walk = np.sqrt(contract([size * size for size in sizes], rank, kept))
        relative = _HALF_EPS[self._weights_dtype] / 2 * (np.abs(value) + _WALK_DEVIATIONS * walk)
        # A weight far below its row's largest is subnormal, and loses a part of that one's size.
        shape = np.broadcast_shapes((1,) * rank, *(size.shape for size in sizes))
        largest = math.prod(float(np.nan_to_num(size, posinf=0).max()) for size in sizes)
        subnormal = _HALF_SMALLEST_SUBNORMAL[self._weights_dtype]
        lost = subnormal * math.sqrt(math.prod(shape[kept:])) * largest
        return np.asarray(np.nan_to_num(relative, nan=0) + lost)

    def finished(self, sums: Sums, count: int, is_of_products: bool = False) -> Bounded:
        """Adds the rounding of the additions to a whole sum of `count` terms."""
        if sums.integral and sums.magnitude.max() <= self._exact:
            return Bounded(sums.value, EXACT, True)
        # Roundings of a long sum mostly cancel, and grow as the root of its length. Terms that
        # repeat can round the same way each time, so short sums are allowed the worst case.
        if self._worst_case_sums:
            growth = count / 4
        else:
            growth = max(min(count, _SHORT_SUM_TERMS) / 4, math.sqrt(count))
        error = sums.error + 2 * self._eps * sums.magnitude
        if self._may_use_tensor_cores and is_of_products:
            # Truncations all go toward zero, so they add up, each in proportion to the running sum.
            # That is about the result, or for terms of both signs the length of their random walk.
            growth = max(growth, _TRUNCATED_ULPS * count)
            walk = np.nan_to_num(sums.magnitude, nan=0, posinf=0) / math.sqrt(count)
            error = error + _TRUNCATED_ULPS * count * self._eps * walk
        error = np.where(
            np.isfinite(sums.magnitude) & (sums.magnitude > self._largest / 2), np.inf, error
        )
        return self._rounded(sums.value, error, growth, lambda: ~np.isfinite(sums.error))


def _may_be_zero(x: Bounded) -> Array:
    """Says where a value's error is so large that the kernel's may be zero."""
    return np.asarray((x.error > 0) & (np.abs(x.value) <= 2 * x.error) | np.isinf(x.error))
