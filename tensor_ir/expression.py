"""The expressions that a stage computes.

    expr := Const | IndexValue | IndexTest | Read | Call(function, expr...) | Reduce(kind, axes, expr)

Expressions are immutable trees. Python's arithmetic operators build them, so that an operator's
definition reads like its formula: `x * x + 1` is `Call("add", (Call("mul", (x, x)), Const(1)))`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias, cast

from tensor_ir.index import Index
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Point, Size, most, value_at
from tilewright_runtime.tensors import DTYPE_BYTES

UNARY_FUNCTIONS = (
    "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "relu", "abs", "floor", "sin", "cos",
)  # fmt: skip
NIBBLE = "nibble"  # of an integer and a number n: the n-th four bits of that integer
BINARY_FUNCTIONS = ("maximum", "minimum", NIBBLE)
CASTS = tuple(DTYPE_BYTES)
COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "and", "or": "or"}
INFIX |= COMPARISONS
COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}
REDUCTIONS = ("sum", "mean", "max", "min")
# These give the first place along one axis at which another reduction finds its value.
ARG_REDUCTIONS = {"argmax": "max", "argmin": "min"}
GATHER = "gather"  # the function of a program's `Gather`
DISPLACED, POSITION = "displaced", "position"  # what it becomes in a graph; see `tensor_ir.gathers`
# Only rewrites for CPUs make the following, and calls of the instructions in `tensor_ir.instructions`.
WORD = "word"  # its 2, 4 or 8 arguments side by side in 32 bits, the first in the lowest
SIGNED_NIBBLE = "signed_nibble"  # like NIBBLE, but from -8 to 7
NIBBLES = "nibbles"  # of a word, n and a mask: that mask of the word without its first n nibbles
SHIFTED = "shifted"  # an integer, shifted right by so many bits
HALVED = "halved"  # an integer's low 16 bits, on which arithmetic stays in 16 bits
WIDENED = {"int16": "signed", "uint16": "unsigned"}  # these make an int32 of such bits again
QUOTIENT = "quotient"  # of two such numbers without a sign, rounded down
INNER_SUM = "inner_sum"  # the sum of its argument over a stage's `inner_axes`


class _Arithmetic:
    """Makes `+ - * / **` on expressions and numbers build a `Call`. Nothing is simplified."""

    __slots__ = ()

    def __add__(self, other: Expr | float) -> Call:
        return call("add", cast("Expr", self), other)

    def __radd__(self, other: float) -> Call:
        return call("add", other, cast("Expr", self))

    def __sub__(self, other: Expr | float) -> Call:
        return call("sub", cast("Expr", self), other)

    def __rsub__(self, other: float) -> Call:
        return call("sub", other, cast("Expr", self))

    def __mul__(self, other: Expr | float) -> Call:
        return call("mul", cast("Expr", self), other)

    def __rmul__(self, other: float) -> Call:
        return call("mul", other, cast("Expr", self))

    def __truediv__(self, other: Expr | float) -> Call:
        return call("div", cast("Expr", self), other)

    def __rtruediv__(self, other: float) -> Call:
        return call("div", other, cast("Expr", self))

    def __pow__(self, exponent: float) -> Call:
        return call("pow", cast("Expr", self), exponent)

    def __neg__(self) -> Call:
        return call("neg", cast("Expr", self))

    def __abs__(self) -> Call:
        return call("abs", cast("Expr", self))


@dataclass(frozen=True, slots=True)
class Axis:
    """An axis is a named variable of a stage or a reduction, which runs from 0 to `extent - 1`.

    The extent may be a run-time `Size`.
    """

    name: str
    extent: int

    def resized(self, values: Point) -> Axis:
        return Axis(self.name, value_at(self.extent, values))

    def text(self, label: Callable[[str], str] = str) -> str:
        """Writes the axis with its extent, like `k:64`."""
        return f"{label(self.name)}:{Index.of_size(self.extent).text(label)}"


@dataclass(frozen=True, slots=True)
class Const(_Arithmetic):
    """A Const is a number."""

    value: float


@dataclass(frozen=True, slots=True)
class IndexValue(_Arithmetic):
    """An IndexValue is an index expression that is used as a number."""

    index: Index


@dataclass(frozen=True, slots=True)
class IndexTest(_Arithmetic):
    """An IndexTest is the condition `index <comparison> 0`.

    It is decided in integers, so it is exact at any size.
    """

    comparison: str
    index: Index


@dataclass(frozen=True)
class Read(_Arithmetic):
    """A Read is one element of a tensor.

    With a `border` its indices may lie outside the tensor. Its value there is `fill` ("pad") or
    the nearest element ("clamp").
    """

    tensor: str
    indices: tuple[Index, ...]
    border: Literal["pad", "clamp"] | None = None
    fill: float = 0.0

    def variables(self) -> list[str]:
        """Gives the axes that the read depends on, each once, in order of appearance."""
        return list(self.slopes)

    @cached_property
    def slopes(self) -> Mapping[str, tuple[tuple[int, int], ...] | None]:
        """Gives, for each axis, the dimensions in which one step moves the read, and how far.

        An axis has None if its steps are not all alike, as under `//` or `%`.
        """
        slopes: dict[str, tuple[tuple[int, int], ...] | None] = {}
        for axis in dict.fromkeys(name for index in self.indices for name in index.variables()):
            each = [index.slope(axis) for index in self.indices]
            slopes[axis] = None if None in each else tuple((d, s) for d, s in enumerate(each) if s)
        return slopes

    def flat_slope(self, strides: tuple[int, ...], axis: str) -> int | None:
        """Gives how far the address moves for one step of `axis`, or None if that varies."""
        if (moves := self.slopes.get(axis, ())) is not None:
            return sum([slope * strides[dimension] for dimension, slope in moves])
        return _address(self, strides).slope(axis)


@lru_cache(maxsize=1024)
def _address(read: Read, strides: tuple[int, ...]) -> Index:
    terms = (index * stride for index, stride in zip(read.indices, strides, strict=True))
    return sum(terms, Index()).rejoined()


@dataclass(frozen=True, slots=True)
class Call(_Arithmetic):
    """A Call applies a function to its arguments.

    `function` is a unary or binary function, an operator of INFIX, a dtype to cast to, or one of
    `neg`, `not` and `where`. A `Gather` is held as a call too.
    """

    function: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Reduce(_Arithmetic):
    """A Reduce combines `body` over all points of `axes`. `kind` is in REDUCTIONS or ARG_REDUCTIONS."""

    kind: str
    axes: tuple[Axis, ...]
    body: Expr


Leaf: TypeAlias = Const | IndexValue | IndexTest | Read
Expr: TypeAlias = Leaf | Call | Reduce


class DataIndex(NamedTuple):
    """A data index is an integer `value` that indexes one `dimension`, of this `extent`."""

    dimension: int
    extent: int
    value: Expr


class Gather(NamedTuple):
    """A gather reads an input at some indices that come from data, as in `E[ids[i], j]`.

    `table` is that read with 0 for each such index. In a tree a gather is a `Call` with all of these
    as arguments, so that every walk finds the reads and the axes of both.
    """

    table: Read
    indices: tuple[DataIndex, ...]

    @staticmethod
    def of(expr: Expr) -> Gather | None:
        """Gives the gather that an expression is, or None if it is something else."""
        if not (isinstance(expr, Call) and expr.function == GATHER):
            return None
        table, *rest = expr.arguments
        dimensions, extents = (map(size_of, rest[n::3]) for n in (0, 1))
        return Gather(cast("Read", table), tuple(map(DataIndex, dimensions, extents, rest[2::3])))

    def as_call(self) -> Call:
        return call(GATHER, self.table, *(part for index in self.indices for part in index))


def call(function: str, *arguments: Expr | float) -> Call:
    """Builds a `Call`, in which each plain number becomes a `Const`."""
    parts = [number(part) if isinstance(part, int | float | Size) else part for part in arguments]
    return Call(function, tuple(parts))


def number(value: float) -> Expr:
    """Gives a number or a run-time size as an expression."""
    return IndexValue(Index.of_size(value)) if isinstance(value, Size) else Const(value)


def float_number(value: int) -> Expr:
    """Does what `number` does, but holds a constant as a float, as a checked program does."""
    return number(value if isinstance(value, Size) else float(value))


def size_of(expr: Expr) -> int:
    """Gives back the whole number or the size that `number` was given."""
    size = int(expr.value) if isinstance(expr, Const) else cast("IndexValue", expr).index.as_size
    assert size is not None
    return size


def extents_of(axes: tuple[Axis, ...]) -> dict[str, int]:
    return {axis.name: axis.extent for axis in axes}


def capacities_of(axes: tuple[Axis, ...]) -> dict[str, int]:
    """Gives the most that each axis's extent can be."""
    return {axis.name: most(axis.extent) for axis in axes}


def count_of(axes: tuple[Axis, ...]) -> int:
    return math.prod(axis.extent for axis in axes)


def read_at(tensor: str, axes: tuple[Axis, ...]) -> Read:
    return Read(tensor, tuple(Index.of(axis.name) for axis in axes))


def walk(expr: Expr) -> Iterator[Expr]:
    """Gives every node, parents first and from left to right."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, Call):
            pending += reversed(node.arguments)
        elif isinstance(node, Reduce):
            pending.append(node.body)


def reads(expr: Expr) -> list[Read]:
    """Gives the distinct reads, from left to right."""
    return list(dict.fromkeys(node for node in walk(expr) if isinstance(node, Read)))


def indices_of(node: object) -> tuple[Index, ...]:
    """Gives the index expressions of this very node, without those of its arguments."""
    if isinstance(node, Read):
        return node.indices
    return (node.index,) if isinstance(node, IndexValue | IndexTest) else ()


def variables(expr: Expr) -> list[str]:
    """Gives every axis that appears, each once, in order of appearance."""
    indices = (index for node in walk(expr) for index in indices_of(node))
    return list(dict.fromkeys(name for index in indices for name in index.variables()))


def sizes_in(expr: Expr) -> Iterator[Size]:
    """Gives the run-time sizes in the expression's indices and reductions. One may come twice."""
    for node in walk(expr):
        if isinstance(node, Reduce):
            yield from (axis.extent for axis in node.axes if isinstance(axis.extent, Size))
        for index in indices_of(node):
            yield from index.sizes()


def transform(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds the expression from the leaves up, passing each node through `change`."""
    if isinstance(expr, Call):
        expr = Call(expr.function, tuple([transform(part, change) for part in expr.arguments]))
    elif isinstance(expr, Reduce):
        expr = replace(expr, body=transform(expr.body, change))
    return change(expr)


def map_indices(expr: Expr, change: Callable[[Index], Index]) -> Expr:
    """Rebuilds the expression with each index passed through `change`."""

    def visit(node: Expr) -> Expr:
        if isinstance(node, Read):
            return Read(node.tensor, tuple(map(change, node.indices)), node.border, node.fill)
        if isinstance(node, IndexValue | IndexTest):
            return replace(node, index=change(node.index))
        return node

    return transform(expr, visit)


def substitute(expr: Expr, values: Mapping[str, Index]) -> Expr:
    return map_indices(expr, lambda index: index.substitute(values))


def map_reads(expr: Expr, change: Callable[[Read], Expr]) -> Expr:
    return transform(expr, lambda node: change(node) if isinstance(node, Read) else node)


def text(expr: Expr, label: Callable[[str], str] = str, nested: bool = False) -> str:
    """Writes the expression in the canonical spelling, with `label` renaming tensors and axes.

    Keys are digests of this text, so it must never change. `language.printer` writes for people.
    """
    match expr:
        case Const(value):
            return repr(value).removesuffix(".0")
        case IndexValue(index):
            return index.text(label) if index.variable else f"({index.text(label)})"
        case IndexTest(comparison, index):
            return f"({index.text(label)} {COMPARISONS[comparison]} 0)"
        case Read(tensor, indices, border, fill):
            element = label(tensor)
            if indices:
                element += f"[{','.join(index.text(label) for index in indices)}]"
            if border == "pad":
                return f"pad({element}, {text(Const(fill))})"
            return f"clamp({element})" if border else element
        case Reduce(kind, axes, body):
            bound = ",".join(axis.text(label) for axis in axes)
            return f"{kind}[{bound}]({text(body, label)})"
        case Call() if gather := Gather.of(expr):
            places = [index.text(label) for index in gather.table.indices]
            for dimension, _, value_there in gather.indices:
                places[dimension] = text(value_there, label)
            return f"{label(gather.table.tensor)}[{','.join(places)}]"
        case Call(function, arguments):
            operator = function in INFIX or function in ("neg", "not")
            parts = [text(argument, label, operator) for argument in arguments]
            if function in CASTS:
                return f"cast({parts[0]}, {function})"
            if not operator:
                return f"{function}({', '.join(parts)})"
            if function in INFIX:
                joined = f" {INFIX[function]} ".join(parts)
            else:
                joined = ("-" if function == "neg" else "not ") + parts[0]
            return f"({joined})" if nested else joined
