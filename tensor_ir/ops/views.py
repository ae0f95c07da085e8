"""Operators that compute nothing: each element of the result is an element of the operand, or a fill."""

from collections.abc import Sequence

from tensor_ir.expression import Expr
from tensor_ir.index import Index
from tensor_ir.ops.operands import At, Operand, Scope


def transpose(x: Operand, order: Sequence[int], at: At) -> Expr:
    """Reads `x` so that dimension `n` of the result is its dimension `order[n]`."""
    return x.read([at[order.index(dimension)] for dimension in range(len(order))])


def strided_slice(x: Operand, ranges: Sequence[range], at: At) -> Expr:
    """Reads the elements of `x` that `ranges` list for each dimension."""
    return x.read([index * r.step + r.start for index, r in zip(at, ranges, strict=True)])


def pad(x: Operand, before: Sequence[int], fill: float, at: At) -> Expr:
    """Reads `x` with `before` places of `fill` in front of each dimension, and `fill` behind it."""
    return x.read([index - count for index, count in zip(at, before, strict=True)], fill)


def repeat(scope: Scope, x: Operand, shape: Sequence[int], at: At) -> Expr:
    """Stretches `x` to `shape`, with each element a whole number of times in a row."""
    from_last = zip(at[::-1], shape[::-1], x.shape[::-1], strict=False)
    return x.read([scope.simplified(index // (new // old)) for index, new, old in from_last][::-1])


def reshape(scope: Scope, x: Operand, shape: Sequence[int], at: At) -> Expr:
    """Reads the element of `x` that has the same row-major position as `at` has in `shape`."""
    flat, from_last = Index(), []
    for index, size in zip(at, shape, strict=True):
        flat = flat * size + index
    for size in reversed(x.shape):
        from_last.append(scope.simplified(flat % size))
        flat = scope.simplified(flat // size)
    return x.read(from_last[::-1])
