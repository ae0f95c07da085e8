"""What the definition of an operator works with.

A definition gets its operands and a place in its output, and builds the expression for that element:

    def transpose(x, order, at):
        return x.read([at[order.index(dimension)] for dimension in range(len(order))])

It does not know what stands behind an operand. For a named op that is an input or a stage. In a
model it may also be another operator, whose own expression then takes the place of the read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from tensor_ir.expression import Axis, Expr, Read
from tensor_ir.index import Index

T = TypeVar("T")

At: TypeAlias = Sequence[Index]  # a place in a tensor: one index for each dimension


class Reader(Protocol):
    """A reader builds the expressions for the elements of one tensor."""

    def __call__(self, at: At, fill: float | None = None, /) -> Expr:
        """Gives the element at a place. With a `fill`, the place may lie outside the tensor."""


class Operand(NamedTuple):
    """An operand is a tensor as an operator sees it.

    An image has its channels first here, however it lies in memory.
    """

    shape: tuple[int, ...]
    read: Reader

    def unpermuted(self, order: Sequence[int]) -> Operand:
        """Gives the tensor whose dimension `order[n]` is stored as dimension `n` of this one."""

        def read(at: At, fill: float | None = None) -> Expr:
            return self.read([at[dimension] for dimension in order], fill)

        return Operand(tuple(self.shape[order.index(n)] for n in range(len(order))), read)


class Scope(Protocol):
    """A scope knows the axes of the stage that is being built."""

    def bind(self, extents: Sequence[int]) -> tuple[tuple[Axis, ...], list[Index]]:
        """Gives new axes for a reduction, and each of them as an index."""

    def simplified(self, index: Index) -> Index:
        """Gives an equal index, which may be shorter."""


def stored_element(tensor: str, at: At, fill: float | None = None) -> Expr:
    """Reads an input or a stage, through `pad` if there is a `fill`."""
    return Read(tensor, tuple(at)) if fill is None else Read(tensor, tuple(at), "pad", fill)


def broadcast(at: At, whole: Sequence[int], shape: Sequence[int]) -> list[Index]:
    """Turns a place in the `whole` into the place in a `shape` that NumPy would stretch to it."""
    places = zip(at[::-1], whole[::-1], shape[::-1], strict=False)
    return [index if size == full else Index() for index, full, size in places][::-1]


def channels_last(items: Sequence[T]) -> list[T]:
    """Reorders an image's sizes or indices from `n, c, y, x` to `n, y, x, c`."""
    return [items[0], *items[2:], items[1]]


def channels_first(items: Sequence[T]) -> list[T]:
    """Reorders an image's sizes or indices from `n, y, x, c` to `n, c, y, x`."""
    return [items[0], items[-1], *items[1:-1]]
