"""Operators that order the last dimension by counting, since the language has no sort."""

from tensor_ir.expression import Expr, Reduce
from tensor_ir.ops.formulas import function, is_below, less, where
from tensor_ir.ops.integers import at_most, equal, truth
from tensor_ir.ops.operands import At, Operand, Scope

_int32 = function("int32")


def rank(scope: Scope, keys: Operand, at: At) -> Expr:
    """Builds the count of the keys in a row that are larger than this one, or equal and before it.

    Unless a key is NaN, each of a row's elements gets another rank, from 0 up.
    """
    axes, (place,) = scope.bind(keys.shape[-1:])
    own, other = keys.read(at), keys.read([*at[:-1], place])
    is_ahead = where(is_below(place, at[-1]), truth(at_most(own, other)), truth(less(own, other)))
    return _int32(Reduce("sum", axes, is_ahead))


def place_of_rank(scope: Scope, ranks: Operand, numbers: Operand, at: At) -> Expr:
    """Builds `sum[k](where(ranks[k] == i, k, 0))`. `numbers` counts from 0, to give `i` and `k`."""
    axes, (place,) = scope.bind(ranks.shape[-1:])
    is_wanted = equal(ranks.read([*at[:-1], place]), numbers.read([at[-1]]))
    return Reduce("sum", axes, where(is_wanted, numbers.read([place]), 0))
