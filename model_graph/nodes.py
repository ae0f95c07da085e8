"""The values and nodes of a network. A node builds the expression for one element of its output."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from model_graph.definitions import Definition
from tensor_ir.expression import Expr
from tensor_ir.ops.operands import At, Operand, Scope


class UnsupportedError(Exception):
    """An operator, or this use of it, has no program. The message says why."""


class Kind(Enum):
    """A node's kind says how it reads its operands. Grouping does not know which operator it is."""

    PRODUCT = auto()  # a convolution or a matrix product
    WINDOW = auto()  # anything else that reads its operand at other places
    REDUCE = auto()
    MAP = auto()  # element by element, with broadcasting
    VIEW = auto()  # it only renames elements
    RESHAPE = auto()  # it does not even move them
    OPAQUE = auto()  # unsupported


VIEWS = (Kind.VIEW, Kind.RESHAPE)


class Derivation(NamedTuple):
    """A derivation is a NumPy function of other constants, each with the shape that it is read in."""

    function: Callable[..., NDArray[Any]]
    operands: tuple[tuple[Value, tuple[int, ...]], ...]


class Quantization(NamedTuple):
    """A quantization says that a value is `(integers - zero) * scale`."""

    integers: Value
    scale: Value
    zero: Value | None = None
    axis: int | None = None  # along which the scales and zero points lie, if there are several
    block: int = (
        0  # if so many neighbours along it share one, they have the integers' other dimensions too
    )
    is_small: bool = False  # whether constant integers are known to lie in the reduced range
    nibbles: int | None = None  # for integers of 4 bits, the least that they can be


@dataclass(eq=False)
class Value:
    """A value is a tensor of the network: an input, a weight, or the output of a node."""

    name: str  # in the model; empty for a step inside one of the model's operators
    shape: tuple[int, ...]
    dtype: str
    is_constant: bool = False
    literal: float | None = None  # the number in every element, if that is known
    producer: Node | None = field(default=None, repr=False)
    # The elements of a constant that is not in the model, but that one of its operators needs.
    table: NDArray[Any] | None = field(default=None, repr=False)
    # How the elements of a constant that is not in the model follow from the model's own.
    derivation: Derivation | None = field(default=None, repr=False)
    quantization: Quantization | None = field(
        default=None, repr=False
    )  # that it is dequantized from

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def definition(self) -> Definition | None:
        return self.producer.definition if self.producer else None

    @property
    def source(self) -> Value:
        """The first operand of the node that computes this value."""
        assert self.producer
        return self.producer.operands[0]


class GroupScope(Scope, Protocol):
    """A GroupScope is what a node sees of the workload that it is being written into."""

    def operand(self, value: Value) -> Operand:
        """Gives a value in the form that an operator's definition reads."""

    def stored(self, value: Value) -> Operand:
        """Gives a value from outside the group as an input of the workload, as a gather needs it."""

    def is_channels_last(self, value: Value) -> bool:
        """Says whether the value lies in memory with its channels last, whole or in blocks."""


Element: TypeAlias = Callable[[GroupScope, At], Expr]


@dataclass(eq=False)
class Node:
    """A node computes one value. One of a framework's operators may become several nodes."""

    kind: Kind
    operands: tuple[Value, ...]  # one that an element reads twice is listed twice
    output: Value
    element: Element | None  # None if the node is opaque
    flops: int  # it may be a run-time size, as may those of a value's shape
    origin: Hashable  # the framework's operator that it is, or is a part of
    definition: Definition | None = None
    reduced: tuple[int, ...] = ()  # a REDUCE's dimensions
    is_unstored: bool = False  # grouping has left it to each kernel that reads it


def is_computed_constant(value: Value) -> bool:
    """Says whether nodes compute a value from constants alone. No memory ever holds such a value."""
    while (node := value.producer) and node.kind is Kind.RESHAPE:
        value = node.operands[0]
    return value.is_constant and value.producer is not None


def underneath(value: Value) -> Value:
    """Gives the value that lies under any views which are not stored."""
    while (node := value.producer) and node.kind in VIEWS and node.is_unstored:
        value = node.operands[0]
    return value


def unaliased(value: Value) -> Value:
    """Looks through reshapes that change nothing, as an Identity or a Pad of no width leaves."""
    while (
        (node := value.producer)
        and node.kind is Kind.RESHAPE
        and node.operands[0].shape == value.shape
    ):
        value = node.operands[0]
    return value
