"""Operators that reduce each row and then use the result along that row: softmax, norms, attention.

These take several steps, so they are written against `Rows`. A named op takes a step as an
expression, and makes a stage of each one that is `named` here. A model takes a step as a node, and
its grouping decides where the stages end.
"""

import math
import operator
from collections.abc import Callable
from typing import Protocol, TypeVar

from tensor_ir.expression import Expr
from tensor_ir.ops.formulas import Formula, exp, less, log, maximum, rsqrt, square, where
from tensor_ir.ops.integers import differs

T = TypeVar("T")

# Any row with a key that it may see has a total of at least 1, so this changes only the other rows.
_LEAST_TOTAL = 1e-30


class Mapper(Protocol[T]):
    """A Mapper takes the steps that work element by element, on tensors of type `T`."""

    def map(self, formula: Formula, *operands: T) -> T:
        """Applies a formula element by element, with broadcasting."""


class Rows(Mapper[T], Protocol[T]):
    """Rows also takes the steps that reduce a row. It knows along which dimensions rows run."""

    def reduce(self, reducer: str, x: T) -> T:
        """Reduces each row to one value, which broadcasts along that row."""

    def named(self, name: str, x: T) -> T:
        """Gives `x` back. A named op stores it in a stage of this name."""


def softmax(rows: Rows[T], x: T) -> T:
    """Gives `exp(x) / sum(exp(x))` along each row."""
    _, weights, total = _exponentials(rows, x)
    return rows.map(operator.truediv, weights, total)


def log_softmax(rows: Rows[T], x: T) -> T:
    """Gives `x - log(sum(exp(x)))` along each row."""
    top, _, total = _exponentials(rows, x)
    return rows.map(lambda x, top, total: x - top - log(total), x, top, total)


def log_sum_exp(rows: Rows[T], x: T) -> T:
    """Gives `log(sum(exp(x)))` for each row, without overflow."""
    # Taking an infinite maximum off would give NaN, where the result is that infinity.
    top = rows.map(lambda top: where(less(abs(top), math.inf), top, 0.0), rows.reduce("max", x))
    total = rows.reduce("sum", rows.map(lambda x, top: exp(x - top), x, top))
    return rows.map(lambda top, total: top + log(total), top, total)


def attention(rows: Rows[T], scores: T, weigh: Callable[[T], T], lowest: float | None = None) -> T:
    """Gives the softmax of the scores times the values, which `weigh` multiplies its argument by.

    If a mask may hide all keys from a query, `lowest` is the least finite number of the scores'
    dtype. Such a query then gives zeros.

    The caller scales the scores: a named op divides them by `sqrt(d)`, and a model multiplies them
    by its own factor. Keys depend on that difference.
    """
    _, weights, total = _exponentials(rows, scores, lowest)
    if lowest is not None:
        total = rows.map(lambda total: maximum(total, _LEAST_TOTAL), total)
    return rows.map(operator.truediv, weigh(weights), total)


def quiet_attention(rows: Rows[T], scores: T, weigh: Callable[[T], T]) -> T:
    """Gives `attention` in which the weights of a row count as zero if they are NaN.

    They are if the row's maximum is NaN or infinite. Each exponential is then NaN or zero, so it is
    enough to drop the NaNs among those, and nothing needs to be divided before the product.
    """
    top = rows.reduce("max", scores)
    weights = rows.map(lambda x, top: _zero_if_nan(exp(x - top)), scores, top)
    total = rows.map(lambda total: maximum(total, _LEAST_TOTAL), rows.reduce("sum", weights))
    return rows.map(operator.truediv, weigh(weights), total)


def _exponentials(rows: Rows[T], x: T, lowest: float | None = None) -> tuple[T, T, T]:
    """Gives each row's maximum, `exp(x - maximum)`, which cannot overflow, and its sum."""
    top = rows.named("top", rows.reduce("max", x))
    if lowest is not None:
        top = rows.map(lambda top: maximum(top, lowest), top)
    weights = rows.named("E", rows.map(lambda x, top: exp(x - top), x, top))
    return top, weights, rows.named("total", rows.reduce("sum", weights))


def standardize(rows: Rows[T], x: T, epsilon: float, mean_reducer: str = "mean") -> T:
    """Gives each row a mean of 0 and a variance of 1, as layer norm does."""
    mean = rows.named("mu", rows.reduce(mean_reducer, x))
    squares = rows.map(lambda x, mean: square(x - mean), x, mean)
    variance = rows.named("var", rows.reduce("mean", squares))
    return rows.map(lambda x, mean, var: _over_root(x - mean, var, epsilon), x, mean, variance)


def rms_normalize(rows: Rows[T], x: T, epsilon: float) -> T:
    """Gives each row a mean square of 1."""
    power = rows.named("power", rows.reduce("mean", rows.map(square, x)))
    return rows.map(lambda x, power: _over_root(x, power, epsilon), x, power)


def batch_norm_terms(
    steps: Mapper[T], scale: T, shift: T, mean: T, variance: T, epsilon: float
) -> tuple[T, T]:
    """Gives the factor and the offset for which batch norm is `x * factor + offset`.

    They depend only on constants, so a kernel works them out once.
    """
    factor = steps.map(lambda scale, var: _over_root(scale, var, epsilon), scale, variance)
    return factor, steps.map(lambda shift, mean, factor: shift - mean * factor, shift, mean, factor)


def scale_and_shift(steps: Mapper[T], x: T, scale: T | None, shift: T | None) -> T:
    """Gives `x * scale + shift`, without whichever of the two is None."""
    if scale is not None:
        x = steps.map(operator.mul, x, scale)
    return x if shift is None else steps.map(operator.add, x, shift)


def _zero_if_nan(x: Expr) -> Expr:
    return where(differs(x, x), 0.0, x)


def _over_root(x: Expr, mean_square: Expr, epsilon: float) -> Expr:
    return x * rsqrt(mean_square + epsilon)
