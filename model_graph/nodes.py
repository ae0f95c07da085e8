"""Values and nodes. A node knows how to write one element of its output in the program language."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, TypeAlias

from tensor_ir.index import Index

At: TypeAlias = Sequence[Index]


class UnsupportedError(Exception):
    """An operator, or this use of it, has no program. The message says why."""


class Kind(Enum):
    PRODUCT = auto()  # a convolution or a matrix product
    WINDOW = auto()  # anything else that reads its operand at other places
    REDUCE = auto()
    MAP = auto()  # element by element, with broadcasting
    VIEW = auto()  # it only renames elements
    RESHAPE = auto()  # it does not even move them
    OPAQUE = auto()  # unsupported


VIEWS = (Kind.VIEW, Kind.RESHAPE)


@dataclass(eq=False)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: str
    is_constant: bool = False
    literal: float | None = None  # of every element, if that is known
    producer: Node | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Scope(Protocol):
    def read(self, value: Value, at: At, fill: str | None = None) -> str:
        """With a `fill`, the place may lie outside."""

    def bind(self, extents: Sequence[int]) -> tuple[str, list[Index]]:
        """New axes for a reduction: their declaration, and each as an index."""

    def simplified(self, index: Index) -> Index: ...

    def is_turned(self, value: Value) -> bool:
        """Whether the value lies in memory with its channels last."""


Element: TypeAlias = Callable[[Scope, At], str]


@dataclass(eq=False)
class Node:
    kind: Kind
    operands: tuple[Value, ...]  # one that an element reads twice is listed twice
    output: Value
    element: Element
    flops: int
    origin: Hashable  # the framework's operator that it is, or is a part of
    reduced: tuple[int, ...] = ()  # a REDUCE's dimensions
    is_unstored: bool = False  # grouping has left it to each kernel that reads it
