"""Operators that combine the elements along whole dimensions: einsum, reductions and prefix sums."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tensor_ir.expression import Expr, Reduce
from tensor_ir.index import Index
from tensor_ir.ops.formulas import is_at_most, where
from tensor_ir.ops.operands import At, Operand, Scope, broadcast

# A mean that sums the differences from a row's first element. It costs a subtraction for each term,
# and is exact for equal values, whose plain sum would round.
SHIFTED_MEAN = "shifted mean"


class Contraction(NamedTuple):
    """A contraction is an einsum's equation. Any hashable value can serve as a letter."""

    terms: Sequence[Sequence[Hashable]]  # the letters of each operand
    result: Sequence[Hashable]
    sizes: Mapping[Hashable, int]  # of the letters, in order of appearance

    @property
    def summed(self) -> list[Hashable]:
        return [letter for letter in self.sizes if letter not in self.result]

    def shape_of(self, letters: Sequence[Hashable]) -> list[int]:
        return [self.sizes[letter] for letter in letters]


def implicit_result(left: str) -> str:
    """Gives the result of an equation without `->`: as in NumPy, its single letters in order."""
    return "".join(sorted(x for x in set(left) if x.isalpha() and left.count(x) == 1))


def einsum(scope: Scope, contraction: Contraction, operands: Sequence[Operand], at: At) -> Expr:
    """Builds `sum[k](A[i,k] * B[k,j])` for `ik,kj->ij`. A dimension of size 1 is broadcast."""
    summed = contraction.summed
    axes, indices = scope.bind(contraction.shape_of(summed))
    places = dict(zip([*contraction.result, *summed], [*at, *indices], strict=True))
    factors = []
    for letters, operand in zip(contraction.terms, operands, strict=True):
        place = [places[letter] for letter in letters]
        factors.append(operand.read(broadcast(place, contraction.shape_of(letters), operand.shape)))
    product: Expr = reduce(operator.mul, factors)
    return Reduce("sum", axes, product) if axes else product


def reduction(
    scope: Scope, reducer: str, x: Operand, dimensions: Sequence[int], kept_at: At
) -> Expr:
    """Builds `max[k](X[i,k])`, for any of the language's reductions or SHIFTED_MEAN.

    `dimensions` are the reduced ones in rising order, and `kept_at` is the place in all others.
    """

    def read(reduced_at: At) -> Expr:
        place = list(kept_at)
        for dimension, index in zip(dimensions, reduced_at, strict=True):
            place.insert(dimension, index)
        return x.read(place)

    axes, indices = scope.bind([x.shape[dimension] for dimension in dimensions])
    term = read(indices)
    if reducer != SHIFTED_MEAN:
        return Reduce(reducer, axes, term)
    first = read([Index()] * len(dimensions))
    return first + Reduce("mean", axes, term - first)


def prefix_sum(scope: Scope, x: Operand, axis: int, lead: int, at: At) -> Expr:
    """Builds `sum[k](where(k <= i + lead, X[k], 0))` along one dimension."""
    axes, (place,) = scope.bind([x.shape[axis]])
    term = x.read([*at[:axis], place, *at[axis + 1 :]])
    return Reduce("sum", axes, where(is_at_most(place, at[axis] + lead), term, 0))
