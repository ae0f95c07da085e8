"""Computes index expressions as IR values, at one point of a register tile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from codegen.builder import Builder, index
from codegen.ir import Literal, Type, Value, Var
from tensor_ir.index import Given, Index, Wrapped
from tilewright_runtime.sizes import Dim, Size

_INT32_SAFE = 2**30  # a vector of indices that all stay below this is computed in int32


class Parts(NamedTuple):
    """An index split as `base + offset + slope * lane + irregular`, where only `irregular` is a vector.

    The points of a tile mostly differ only in the constant `offset`, so they share one `base`.
    """

    base: Value
    offset: int
    slope: int
    irregular: Value | None


@dataclass(frozen=True)
class Integers:
    """Emits index arithmetic at one place in a nest.

    A counter is one of three things there: a value in `counters` if its loop really runs, a constant in
    the point if its loop is unrolled, or the lane if it is the `lane_counter`.
    """

    builder: Builder
    trips: Mapping[str, int]  # of every counter
    counters: Mapping[str, Value]  # of the loops that really run, and the values of the dims
    lane_counter: str = ""
    lanes: int = 1
    _bases: dict[tuple[tuple[Var, int], ...], Value] = field(default_factory=dict)

    def parts(self, expression: Index, point: Mapping[str, int]) -> Parts:
        """Splits an index into its parts at a point, and emits those that are not constants."""
        b, offset, slope = self.builder, expression.offset, 0
        scalars: list[tuple[Var, int]] = []
        irregular = None
        for atom, coefficient in expression.terms:
            if isinstance(atom, Wrapped):
                value = self._wrapped(atom, point)
            elif isinstance(atom, Given):
                value = self.size(atom.value)
            elif atom == self.lane_counter:
                slope = coefficient
                continue
            else:
                value = index(point[atom]) if atom in point else self.counters[atom]
            if value.type.lanes > 1:
                term = b.op("mul", b.convert(value, "int64"), coefficient)
                irregular = term if irregular is None else b.op("add", irregular, term)
            elif isinstance(value, Var):
                scalars.append((value, coefficient))
            else:
                assert isinstance(value.value, int)
                offset += value.value * coefficient
        return Parts(self._base(tuple(scalars)), offset, slope, irregular)

    def _base(self, terms: tuple[tuple[Var, int], ...]) -> Value:
        """Gives the sum of the counters, each times its coefficient."""
        if terms not in self._bases:
            # Outermost first, so that each partial sum is computed as far out as it can be.
            b = self.builder
            base: Value = index(0)
            for value, coefficient in sorted(terms, key=lambda term: term[0].depth):
                base = b.op("add", base, b.op("mul", value, coefficient))
            self._bases[terms] = base
        return self._bases[terms]

    def value(self, expression: Index, point: Mapping[str, int]) -> Value:
        """Gives an index as a scalar, or as a vector if it differs between lanes.

        A vector is of int32 where that cannot overflow.
        """
        b = self.builder
        parts = self.parts(expression, point)
        scalar = b.op("add", parts.base, parts.offset)
        if not parts.slope and parts.irregular is None:
            return scalar
        narrow = max(map(abs, expression.bounds(self.trips))) < _INT32_SAFE
        kind = "int32" if narrow else "int64"
        return b.op("add", b.convert(scalar, kind), self.spread(parts, kind))

    def spread(self, parts: Parts, scalar: str) -> Value:
        """Gives the part of an index that differs between lanes, as a vector of `scalar`."""
        steps = tuple(parts.slope * lane for lane in range(self.lanes))
        regular = Literal(Type(scalar, self.lanes), steps)
        if parts.irregular is None:
            return regular
        return self.builder.op("add", self.builder.convert(parts.irregular, scalar), regular)

    def size(self, size: int) -> Value:
        """Gives the value that a run-time size has in this call."""
        if not isinstance(size, Size):
            return index(size)
        b = self.builder
        total: Value = index(0)
        for factors, coefficient in size.terms:
            term: Value = index(coefficient)
            for factor in factors:
                if isinstance(factor, Dim):
                    term = b.op("mul", self.counters[factor.name], term)
                else:
                    quotient = Wrapped("div", Index.of_size(factor.dividend), factor.by)
                    term = b.op("mul", self._wrapped(quotient, {}), term)
            total = b.op("add", total, term)
        return total

    def _wrapped_by_size(self, atom: Wrapped, point: Mapping[str, int]) -> Value:
        """Emits a product with a run-time size, or what `_wrapped` does with one."""
        b, by = self.builder, self.size(atom.by)
        inner = b.convert(self.value(atom.inner, point), "int64")
        if atom.op == "mul":
            return b.op("mul", inner, by)
        if atom.op == "clamp":
            return b.op("max", b.op("min", inner, b.op("sub", by, 1)), 0)
        by = b.op("max", by, 1)  # this may be hoisted out of a loop that has no trips
        lift = max(0, -atom.inner.bounds(self.trips)[0])
        result = b.op(atom.op, b.op("add", inner, b.op("mul", by, lift)), by)
        return b.op("sub", result, lift) if atom.op == "div" else result

    def _wrapped(self, atom: Wrapped, point: Mapping[str, int]) -> Value:
        """Emits a division, a remainder or a clamp of an index."""
        if isinstance(atom.by, Size):
            return self._wrapped_by_size(atom, point)
        b = self.builder
        # The IR divides only non-negative numbers, so whole multiples are added and taken off.
        lift = 0 if atom.op == "clamp" else max(0, -(atom.inner.bounds(self.trips)[0] // atom.by))
        inner = self.value(atom.inner + lift * atom.by, point)
        if atom.by >= _INT32_SAFE:
            inner = b.convert(inner, "int64")
        if atom.op == "clamp":
            return b.op("min", b.op("max", inner, 0), atom.by - 1)
        result = b.op(atom.op, inner, atom.by)
        return b.op("sub", result, lift) if atom.op == "div" else result
