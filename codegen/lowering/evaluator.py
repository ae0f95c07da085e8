"""Evaluates a formula at the points of a tile, sharing what the points have in common."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from codegen.builder import Builder
from codegen.ir import Literal, Type, Value
from codegen.lowering.conversions import cast
from codegen.lowering.division import divide_by_constant
from codegen.lowering.functions import apply_function
from codegen.lowering.integers import Integers
from codegen.lowering.multiply_adds import FusedSum, find_fusions
from tensor_ir.constants import Divisor
from tensor_ir.expression import CASTS, DISPLACED, POSITION, Const, IndexTest, IndexValue, Read
from tensor_ir.index import Index
from tensor_ir.plan.formula import Apply, Formula, Step
from tensor_ir.plan.nest import Nest
from tilewright_runtime.tensors import INTEGER_RANGES

Point: TypeAlias = dict[str, int]  # a value for the counter of each unrolled loop

_IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}
_UNUSED = Literal(
    Type("bool"), False
)  # holds the place of a product that is fused away, or of a table


def points_of(trips: Mapping[str, int]) -> list[Point]:
    """Lists the points of a tile in the order in which its unrolled loops would visit them."""
    return [
        dict(zip(trips, at, strict=True)) for at in itertools.product(*map(range, trips.values()))
    ]


def identity(nest: Nest, kind: Type) -> Literal:
    """Gives the value that a reduction's accumulators start as."""
    start = _IDENTITIES[str(nest.reducer)]
    if kind.is_float:
        return Literal(kind, start)
    least, most = INTEGER_RANGES[kind.scalar]
    return Literal(kind, min(max(start, least), most))


class Evaluator(ABC):
    """An evaluator emits the steps of one formula at the points of one tile.

    A step is emitted once for all the points that agree on the axes it depends on. In a tile of `A[i,k]
    * B[k,j]`, for example, one read of `A` serves every `j`. A subclass says how reads are done.
    """

    def __init__(
        self,
        formula: Formula,
        integers: Integers,
        positions: Mapping[str, Index],
        unrolled: Mapping[str, str],
        float_dtype: str,
        recurrence: str = "",
    ) -> None:
        """`positions` restates each axis in counters; `unrolled` gives each such counter's axis.

        `recurrence` names the formula's own stage, if that is a recurrence in floats.
        """
        self._fused, self._absorbed = find_fusions(formula, recurrence)
        self._absorbed |= formula.tables
        self._formula, self._integers, self._positions = formula, integers, positions
        self._b: Builder = integers.builder
        self._dtype = float_dtype
        counters = {
            axes: tuple([counter for counter, axis in unrolled.items() if axis in axes])
            for axes in set(formula.axes)
        }
        self._counters = [counters[axes] for axes in formula.axes]
        self._groups: dict[tuple[int, ...], list[tuple[tuple[str, ...], set[int]]]] = {}
        # For some counters and their values, the steps that depend on just those counters.
        self._values: dict[Hashable, dict[int, Value]] = {}
        self._in_counters: dict[Index, Index] = {}

    def values(self, wanted: tuple[int, ...], point: Point) -> list[Value]:
        """Gives the values of some steps at a point."""
        values: dict[int, Value] = {}
        fresh = []
        for counters, numbers in self._by_counters(wanted):
            place = (counters, *[point[counter] for counter in counters])
            known = self._values.setdefault(place, {})
            values |= known
            fresh += [(number, known) for number in numbers - known.keys()]
        for number, known in sorted(fresh):
            if number in known:  # a step may ask for others by itself
                value = known[number]
            elif number in self._absorbed:
                value = _UNUSED
            elif number in self._fused:
                value = self._multiply_add(self._fused[number], values)
            else:
                value = self._step(self._formula.steps[number], point, values)
            values[number] = known[number] = value
        return [values[number] for number in wanted]

    def _by_counters(self, wanted: tuple[int, ...]) -> list[tuple[tuple[str, ...], set[int]]]:
        """Groups the steps that lead to some others by the unrolled loops that they depend on."""
        if wanted not in self._groups:
            groups: dict[tuple[str, ...], set[int]] = {}
            for number in self._formula.needed_for(wanted):
                groups.setdefault(self._counters[number], set()).add(number)
            self._groups[wanted] = list(groups.items())
        return self._groups[wanted]

    def value(self, number: int, point: Point) -> Value:
        return self.values((number,), point)[0]

    def arguments(self, number: int, point: Point) -> list[Value]:
        """Gives the values that a step is applied to, without emitting the step itself."""
        return self.values(self._formula.arguments(number), point)

    def result(self, point: Point) -> Value:
        return self.value(len(self._formula.steps) - 1, point)

    def _set(self, number: int, point: Point, value: Value) -> None:
        """Gives a step its value at a point, and at all that agree with that on the step's axes."""
        counters = self._counters[number]
        place = (counters, *[point[counter] for counter in counters])
        self._values.setdefault(place, {})[number] = value

    def test(self, test: IndexTest, point: Point) -> Value:
        """Gives whether a test of an index against 0 holds at a point."""
        return self._b.op(test.comparison, self._integer(test.index, point), 0)

    @abstractmethod
    def _read(self, read: Read, point: Point) -> Value:
        """Gives the element that a read finds at a point, in the dtype of arithmetic."""

    @abstractmethod
    def _displaced_read(self, read: Read, point: Point, offset: Value) -> Value:
        """Gives the element that lies `offset` elements after a read's own, likewise."""

    def _apply(self, function: str, arguments: Sequence[Value]) -> Value:
        return apply_function(self._b, function, arguments)

    def _multiply_add(self, fused: FusedSum, earlier: Mapping[int, Value]) -> Value:
        factor, other, addend = (earlier[n] for n in (*fused.factors, fused.addend))
        if fused.negates_product:
            factor = self._b.op("neg", factor)
        if fused.negates_addend:
            addend = self._b.op("neg", addend)
        return self._b.op("fma", factor, other, addend)

    def _step(self, step: Step, point: Point, earlier: Mapping[int, Value]) -> Value:
        """Emits one step, given the values of the `earlier` ones."""
        match step:
            case Apply(function, (argument,)) if function in CASTS:
                source = self._formula.steps[argument]
                if function in ("int32", "int64") and isinstance(source, IndexValue):
                    # The index does not pass through a float, so it is exact at any size.
                    return cast(self._b, self._integer(source.index, point), function, self._dtype)
                return cast(self._b, earlier[argument], function, self._dtype)
            case Apply("div", (x, by)) if isinstance(divisor := self._formula.steps[by], Divisor):
                return divide_by_constant(self._b, earlier[x], divisor.value)
            case Apply(function, (table, offset)) if function == DISPLACED:
                read = self._formula.steps[table]
                assert isinstance(read, Read)
                return self._displaced_read(read, point, earlier[offset])
            case Apply(function, (place, extent)) if function == POSITION and isinstance(
                size := self._formula.steps[extent], IndexValue
            ):
                return self._apply(function, [earlier[place], self._integer(size.index, point)])
            case Apply(function, arguments):
                return self._apply(function, [earlier[number] for number in arguments])
            case Const(value):
                return Literal(Type(self._dtype), value)
            case IndexValue(index):
                return self._b.convert(self._integer(index, point), self._dtype)
            case IndexTest():
                return self.test(step, point)
        return self._read(step, point)

    def _integer(self, index: Index, point: Point) -> Value:
        if index not in self._in_counters:
            self._in_counters[index] = index.substitute(self._positions)
        return self._integers.value(self._in_counters[index], point)
