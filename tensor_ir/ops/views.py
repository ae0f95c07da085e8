"""Operators that compute nothing: each element of the result is an element of the operand, or a fill."""

from collections.abc import Sequence
from typing import Protocol

from tensor_ir.expression import Expr, IndexTest
from tensor_ir.index import Index
from tensor_ir.ops.formulas import is_below, where
from tensor_ir.ops.operands import At, Operand, Scope


class Steps(Protocol):
    """Steps are evenly spaced places along a dimension, as a `range` has them."""

    @property
    def start(self) -> int: ...

    @property
    def step(self) -> int: ...


def transpose(x: Operand, order: Sequence[int], at: At) -> Expr:
    """Reads `x` so that dimension `n` of the result is its dimension `order[n]`."""
    return x.read([at[order.index(dimension)] for dimension in range(len(order))])


def strided_slice(x: Operand, ranges: Sequence[Steps], at: At) -> Expr:
    """Reads the elements of `x` that `ranges` list for each dimension."""
    return x.read([index * r.step + r.start for index, r in zip(at, ranges, strict=True)])


def pad(x: Operand, before: Sequence[int], fill: float, at: At) -> Expr:
    """Reads `x` with `before` places of `fill` in front of each dimension, and `fill` behind it."""
    return x.read([index - count for index, count in zip(at, before, strict=True)], fill)


def repeat(scope: Scope, x: Operand, shape: Sequence[int], at: At) -> Expr:
    """Stretches `x` to `shape`, with each element a whole number of times in a row."""
    from_last = zip(at[::-1], shape[::-1], x.shape[::-1], strict=False)
    places = (Index() if old == 1 else index // (new // old) for index, new, old in from_last)
    return x.read(list(map(scope.simplified, places))[::-1])


def reshape(scope: Scope, x: Operand, shape: Sequence[int], at: At) -> Expr:
    """Reads the element of `x` that has the same row-major position as `at` has in `shape`."""
    flat, from_last = Index(), []
    for index, size in zip(at, shape, strict=True):
        flat = flat * size + index
    for size in reversed(x.shape):
        from_last.append(scope.simplified(flat % size))
        flat = scope.simplified(flat // size)
    return x.read(from_last[::-1])


def tile(scope: Scope, x: Operand, at: At) -> Expr:
    """Reads `x` as if copies of it followed each other without end along each dimension."""
    return x.read([scope.simplified(index % size) for index, size in zip(at, x.shape, strict=True)])


def strided_take(x: Operand, axis: int, start: int, steps: Sequence[int], at: At) -> Expr:
    """Reads `x` with one dimension for each of `steps` in place of `axis`, all running along that."""
    end = axis + len(steps)
    moves = (index * step for index, step in zip(at[axis:end], steps, strict=True))
    return x.read([*at[:axis], sum(moves, Index((), start)), *at[end:]])


def concatenate(parts: Sequence[Operand], axis: int, at: At) -> Expr:
    """Builds `where(i < 3, pad(A[i], 0), pad(B[i-3], 0))`, for any number of parts."""
    first, *rest = parts
    element = first.read(at, 0)
    if not rest:
        return element
    size = first.shape[axis]
    further = concatenate(rest, axis, [*at[:axis], at[axis] - size, *at[axis + 1 :]])
    return where(is_below(at[axis], size), element, further)


def concatenate_blocks(
    scope: Scope, parts: Sequence[Operand], axis: int, block: int, at: At
) -> Expr:
    """Builds `where(i // 64 == 0, A[i % 64], B[i % 64])`, for parts that are multiples of a block.

    No read needs a mask, and the tests vanish once the axis is split and its outer part unrolled.
    """
    number, within = scope.simplified(at[axis] // block), scope.simplified(at[axis] % block)
    *blocks, element = (
        part.read([*at[:axis], within + start, *at[axis + 1 :]])
        for part in parts
        for start in range(0, part.shape[axis], block)
    )
    for place, earlier in reversed(list(enumerate(blocks))):
        element = where(IndexTest("eq", number - place), earlier, element)
    return element
