"""Emits the values of statements, as scalars or as vectors, with the loads and stores that they need."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from codegen import ir
from codegen.loops.coordinates import Position
from codegen.lowering.functions import apply_function
from tensor_ir.loops.affine import Affine
from tensor_ir.loops.values import (
    COMPARISONS,
    LIBRARY_FUNCTIONS,
    Apply,
    Element,
    Index,
    Number,
    Value,
    is_float,
)

_OWN_FUNCTIONS = ("exp", "log", "tanh", "erf", "sin", "cos")  # which have vector code
_MOST_MULTIPLIED_EXPONENT = 8
_SAFE_DIVISORS = (2.0**-60, 2.0**60)  # both parts of such a one's reciprocal are normal numbers


class Lanes(NamedTuple):
    """The lanes of a vector are so many trips of the loop at a depth. A scalar has one."""

    depth: int = -1
    width: int = 1


class Evaluator:
    """Emits values within one block.

    A store is held back until `flush`, or until its buffer is used at another address. So several
    updates of one element in a row need only one load and one store.
    """

    def __init__(
        self,
        position: Position,
        buffers: Mapping[str, ir.BufferRef],
        is_exact: bool,
        lanes: Lanes = Lanes(),  # noqa: B008 (it is a tuple)
        hoisted: Mapping[Value, ir.Value] | None = None,
    ) -> None:
        self._position, self._b, self._buffers = position, position.b, buffers
        self._is_exact, self._lanes, self._hoisted = (
            is_exact,
            lanes,
            {} if hoisted is None else hoisted,
        )
        self._held: dict[str, tuple[Element, ir.Value]] = {}

    def value(self, value: Value, is_sensitive: bool = False) -> ir.Value:
        """Emits a value. It stays a scalar if all lanes have the same.

        A value `is_sensitive` if it is compared or rounded, so that its last bit may matter.
        """
        if self._hoisted and value in self._hoisted:
            return self._hoisted[value]
        if isinstance(value, Number):
            return ir.Literal(ir.Type(value.dtype), value.value)
        if isinstance(value, Index):
            return self._index(value.affine)
        if isinstance(value, Element):
            return self._load(value)
        if not (self._is_exact or is_sensitive) and (quick := self._quickly(value)):
            return quick
        is_discrete = value.function in (*COMPARISONS, "floor", "round") or not is_float(
            value.dtype
        )
        operands = [self.value(operand, is_sensitive or is_discrete) for operand in value.operands]
        return self._applied(value.function, operands, value.dtype)

    def _quickly(self, value: Apply) -> ir.Value | None:
        """Emits a float operation in a quicker form that rounds a little differently, if it has one."""
        b = self._b
        match value:
            case Apply("add" | "sub" as function, operands) if is_float(value.dtype):
                for place in (1, 0):
                    if factors := self._factors(
                        operands[place], is_negated=function == "sub" and place == 1
                    ):
                        other = self.value(operands[1 - place])
                        return b.op(
                            "fma",
                            *factors,
                            b.op("neg", other) if function == "sub" and not place else other,
                        )
            case Apply("div", (dividend, Number(divisor))) if (
                _SAFE_DIVISORS[0] < abs(divisor) < _SAFE_DIVISORS[1]
            ):
                high, low = _reciprocal(divisor, value.dtype)
                if not low:
                    return b.op("mul", self.value(dividend), high)
                if b.hardware.has_fma:
                    return b.op("fma", x := self.value(dividend), high, b.op("mul", x, low))
            case Apply("pow", (base, Number(exponent))) if (
                abs(exponent) <= _MOST_MULTIPLIED_EXPONENT and float(2 * exponent).is_integer()
            ):
                return apply_function(
                    b, "pow", [self.value(base), ir.Literal(ir.Type(value.dtype), float(exponent))]
                )
            case Apply(function, (operand,)) if (
                function in _OWN_FUNCTIONS and self._lanes.width > 1
            ):
                return apply_function(b, function, [self.value(operand)])
        return None

    def _factors(self, value: Value, is_negated: bool) -> list[ir.Value]:
        """Gives the two factors of a value that is a product, and none for any other."""
        if not isinstance(value, Apply) or value in self._hoisted:
            return []
        if value.function == "neg":
            return self._factors(value.operands[0], not is_negated)
        if value.function != "mul":
            return []
        first, second = map(self.value, value.operands)
        return [self._b.op("neg", first) if is_negated else first, second]

    def _applied(self, function: str, operands: list[ir.Value], dtype: str) -> ir.Value:
        b, first = self._b, operands[0]
        if function in LIBRARY_FUNCTIONS:
            lanes = range(max(operand.type.lanes for operand in operands))
            results = [
                b.op(ir.LIBRARY + function, *(self._lane(x, n) for x in operands)) for n in lanes
            ]
            return b.join(results) if len(results) > 1 else results[0]
        if function == "convert" and first.type.scalar == "bool":
            return self._as_number(first, dtype)
        if function == "convert":  # a float too large for a narrow integer wraps around
            return b.convert(first if is_float(dtype) else b.convert(first, "int64"), dtype)
        if function == "floordiv":  # of a negative x, it is -1 - (-1 - x) // divisor
            is_negative = b.op("lt", first, 0)
            quotient = b.op(
                "div", b.op("select", is_negative, b.op("sub", -1, first), first), operands[1]
            )
            return b.op("select", is_negative, b.op("sub", -1, quotient), quotient)
        if function in COMPARISONS and first.type.scalar == "bool":
            operands = [self._as_number(operand, "int32") for operand in operands]
        if function == "where" and isinstance(first, ir.Literal):
            return operands[1] if first.value else operands[2]
        return apply_function(b, function, operands)

    def _as_number(self, truth: ir.Value, dtype: str) -> ir.Value:
        one, zero = (ir.Literal(ir.Type(dtype), number) for number in (1, 0))
        return self._b.op("select", truth, one, zero)

    def _lane(self, value: ir.Value, lane: int) -> ir.Value:
        return self._b.shuffle([value], [lane]) if value.type.lanes > 1 else value

    # Memory.

    def _in_each_lane(self, affine: Affine) -> list[Affine]:
        depth, count = self._lanes
        return [affine.replaced({depth: Affine.of(depth) + lane}) for lane in range(count)]

    def _slope(self, affine: Affine) -> int | None:
        return affine.slope(self._lanes.depth) if self._lanes.width > 1 else 0

    def _index(self, affine: Affine) -> ir.Value:
        slope, count = self._slope(affine), self._lanes.width
        if slope is None:
            return self._b.join([*map(self._position.value, self._in_each_lane(affine))])
        steps = ir.Literal(ir.Type("int64", count), tuple(slope * lane for lane in range(count)))
        return (
            self._b.op("add", self._position.value(affine), steps)
            if slope
            else self._position.value(affine)
        )

    def address(self, buffer: str, offset: Affine) -> ir.Address:
        return ir.Address(
            self._buffers[buffer], self._position.value(Affine(offset.terms)), offset.constant
        )

    def _load(self, element: Element) -> ir.Value:
        if element.array in self._held and self._held[element.array][0] == element:
            return self._held[element.array][1]
        self._release(element.array)
        b, (offset,), count = self._b, element.subscripts, self._lanes.width
        match self._slope(offset):
            case 0:
                loaded = b.load(self.address(element.array, offset), 1)
            case 1:
                loaded = b.load(self.address(element.array, offset), count)
            case -1:
                backwards = b.load(self.address(element.array, offset - (count - 1)), count)
                loaded = b.shuffle([backwards], range(count)[::-1])
            case _:
                loaded = b.join(
                    [b.load(self.address(element.array, x), 1) for x in self._in_each_lane(offset)]
                )
        return b.op("ne", loaded, 0) if element.dtype == "bool" else loaded

    def store(self, element: Element, value: ir.Value) -> None:
        if element.array in self._held and self._held[element.array][0] != element:
            self._release(element.array)
        self._held[element.array] = element, value

    def flush(self) -> None:
        """Emits the stores that are held back. Call it before the block ends or another begins."""
        for array in list(self._held):
            self._release(array)

    def _release(self, array: str) -> None:
        if array not in self._held:
            return
        element, value = self._held.pop(array)
        b, (offset,), count = self._b, element.subscripts, self._lanes.width
        value = self._as_number(value, "int8") if element.dtype == "bool" else value
        match self._slope(offset):
            case 1:
                b.store(self.address(array, offset), b.splat(value, count))
            case -1:
                backwards = b.shuffle([b.splat(value, count)], range(count)[::-1])
                b.store(self.address(array, offset - (count - 1)), backwards)
            case _:
                for lane, own in enumerate(self._in_each_lane(offset) if count > 1 else [offset]):
                    b.store(self.address(array, own), self._lane(value, lane))


def _reciprocal(divisor: float, dtype: str) -> tuple[float, float]:
    """Gives two numbers of one sign whose sum is `1 / divisor` to twice the dtype's precision."""
    rounded = np.dtype(dtype).type
    exact = 1 / Fraction(float(rounded(divisor)))
    high = rounded(float(exact))
    if abs(Fraction(float(high))) > abs(exact):
        high = np.nextafter(high, rounded(0))
    return float(high), math.copysign(float(exact - Fraction(float(high))), divisor)
