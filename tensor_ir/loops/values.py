"""The values that statements compute, as trees in which every node has the dtype that Numba gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tensor_ir.loops.affine import Affine, Atom, constant

DTYPES = ("float64", "float32", "int64", "int32", "int16", "int8", "bool")  # that a nest may hold
COMPARISONS = ("lt", "le", "eq", "ne")
# These have the same names in the C library, which computes them wherever we have no vector code.
LIBRARY_FUNCTIONS = {
    "exp": 1, "exp2": 1, "expm1": 1, "log": 1, "log2": 1, "log10": 1, "log1p": 1, "sin": 1, "cos": 1,
    "tan": 1, "asin": 1, "acos": 1, "atan": 1, "sinh": 1, "cosh": 1, "tanh": 1, "asinh": 1, "acosh": 1,
    "atanh": 1, "erf": 1, "erfc": 1, "atan2": 2, "hypot": 2, "pow": 2,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Number:
    """A number is a constant. Whole ones of a usual size are an `Index` instead."""

    value: float
    dtype: str


@dataclass(frozen=True, slots=True)
class Index:
    """An index is a whole number that follows from the counters alone."""

    affine: Affine
    dtype: ClassVar[str] = "int64"


@dataclass(frozen=True, slots=True)
class Element:
    """An element of an array is what a statement reads or writes. A scalar has no subscripts."""

    array: str
    subscripts: tuple[Affine, ...]
    dtype: str


@dataclass(frozen=True, slots=True)
class Apply:
    """An application of a function, whose operands have been converted to the dtypes that it takes.

    The functions are the `COMPARISONS`, the `LIBRARY_FUNCTIONS` and these:

        any number   add sub mul neg abs, convert, and where(condition, if true, if false)
        floats       div sqrt floor round copysign
        integers     and or shl shr, and floordiv by a positive constant
        booleans     and or not
    """

    function: str
    operands: tuple[Value, ...]
    dtype: str


Value: TypeAlias = Number | Index | Element | Apply


def whole(number: int) -> Index:
    return Index(constant(number))


def fixed_number(value: Value) -> int | None:
    """Gives the value if it is a whole constant."""
    return value.affine.constant if isinstance(value, Index) and not value.affine.terms else None


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def common_dtype(first: str, second: str) -> str:
    """Gives the dtype that holds both, as a variable does that is assigned both."""
    if {first, second} in ({"float32", "int32"}, {"float32", "int64"}):
        return "float64"
    return min(first, second, key=DTYPES.index)


def arithmetic_dtype(*operands: Value) -> str:
    """Gives the dtype in which Numba computes with these: all whole numbers become int64."""
    dtype = operands[0].dtype
    for operand in operands[1:]:
        dtype = common_dtype(dtype, operand.dtype)
    return dtype if is_float(dtype) else "int64"


def converted(value: Value, dtype: str) -> Value:
    if value.dtype == dtype:
        return value
    if (number := fixed_number(value)) is not None and is_float(dtype):
        return Number(float(number), dtype)
    if dtype == "bool":
        return applied("ne", value, Number(0, value.dtype), dtype=value.dtype)
    return Apply("convert", (value,), dtype)


def applied(function: str, *operands: Value, dtype: str = "") -> Value:
    """Applies a function after converting its operands to `dtype`, or else as arithmetic does."""
    dtype = dtype or arithmetic_dtype(*operands)
    result = "bool" if function in COMPARISONS else dtype
    return Apply(function, tuple(converted(operand, dtype) for operand in operands), result)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    dtype = common_dtype(if_true.dtype, if_false.dtype)
    return Apply("where", (condition, converted(if_true, dtype), converted(if_false, dtype)), dtype)


def walk(value: Value) -> Iterator[Value]:
    """Gives every node, each before its operands."""
    yield value
    if isinstance(value, Apply):
        for operand in value.operands:
            yield from walk(operand)


def elements(value: Value) -> list[Element]:
    """Gives the distinct elements that a value reads."""
    return list(dict.fromkeys(node for node in walk(value) if isinstance(node, Element)))


def with_leaves(value: Value, change: Callable[[Index | Element], Value]) -> Value:
    """Gives the value with each index and element changed."""
    if isinstance(value, Apply):
        operands = tuple(with_leaves(operand, change) for operand in value.operands)
        return Apply(value.function, operands, value.dtype)
    return value if isinstance(value, Number) else change(value)


def substituted(value: Value, counters: Mapping[Atom, Affine]) -> Value:
    """Gives the value with these expressions in place of its counters."""

    def change(leaf: Index | Element) -> Value:
        if isinstance(leaf, Index):
            return Index(leaf.affine.replaced(counters))
        return Element(leaf.array, tuple(x.replaced(counters) for x in leaf.subscripts), leaf.dtype)

    return with_leaves(value, change)


def counters_in(value: Value) -> frozenset[int]:
    """Gives the counters that a value depends on."""
    found: set[int] = set()
    for node in walk(value):
        if isinstance(node, Index):
            found |= node.affine.counters
        elif isinstance(node, Element):
            found.update(*(subscript.counters for subscript in node.subscripts))
    return frozenset(found)
