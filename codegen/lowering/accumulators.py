"""Updates the accumulators of a reduction's register tile on a CPU."""

import itertools
from collections.abc import Sequence

from codegen.ir import Address, Type, Value
from codegen.lowering.access import TileMemory
from codegen.lowering.conversions import in_memory
from codegen.lowering.dots import add_dot
from codegen.lowering.evaluator import Point, identity, points_of
from codegen.lowering.formulas import Operands, TileEvaluator
from codegen.lowering.functions import apply_function
from codegen.lowering.multiply_adds import fused_factors
from codegen.lowering.next_panels import next_panel_prefetches
from codegen.lowering.row_pairs import RowPairs, Slot
from tensor_ir.dtypes import computed_dtype
from tensor_ir.expression import COMBINERS
from tensor_ir.instructions.table import CPU_INSTRUCTIONS
from tensor_ir.plan.formula import Apply
from tensor_ir.plan.nest import Nest, Plan


class Accumulators:
    """Emits what one nest does to its accumulators.

    A *slot* identifies one accumulator, by the `counters` of the unrolled loops that have their own. If
    the formula has an inner sum, terms go into a second set, which `fold` then adds to the first.
    """

    def __init__(self, plan: Plan, nest: Nest, operands: Operands) -> None:
        self._graph, self._nest, self._operands = plan.graph, nest, operands
        self._prefetches = list(next_panel_prefetches(plan, nest, operands))
        vector = nest.space.vector
        self.lane_reduction = vector.axis if vector and vector.reduces else None
        # Unrolling the vector axis of a reduction gives several accumulators, to hide latency.
        self.counters = [
            loop.counter
            for loop in nest.space.unrolled
            if not loop.reduces or loop.axis == self.lane_reduction
        ]

    def slots(self, memory: TileMemory) -> list[Slot]:
        trips = memory.trips()
        return list(itertools.product(*(range(trips[counter]) for counter in self.counters)))

    def start(self, slots: Sequence[Slot], is_inner: bool = False) -> list[Value]:
        """Gives the accumulators before any term."""
        graph, name = self._graph, self._nest.name
        dtype = graph.dtypes[name]
        if is_inner:
            dtype = computed_dtype(graph.stage[name].term, graph.dtypes, graph.dtype)
        return [identity(self._nest, Type(in_memory(dtype), self._nest.space.lanes))] * len(slots)

    def combined(self, memory: TileMemory, left: Value, right: Value) -> Value:
        return apply_function(memory.b, COMBINERS[str(self._nest.reducer)], [left, right])

    def add_terms(
        self, memory: TileMemory, slots: Sequence[Slot], values: Sequence[Value]
    ) -> list[Value]:
        """Combines the term at each point of the tile into its accumulator, and gives the new values."""
        b, formula = memory.b, self._nest.formula
        totals, pairs = dict(zip(slots, values, strict=True)), self._pairs(memory, slots)
        evaluator = TileEvaluator(formula, self._operands, memory)
        for buffer, element in self._prefetches:
            base, offset, *_ = memory.integers.parts(element, {})
            b.prefetch(Address(buffer, base, offset), is_distant=True)
        # Between the steps of an unrolled reduction, operands are loaded again, not kept.
        outer = itertools.takewhile(
            lambda loop: loop.counter not in self.counters, self._nest.space.unrolled
        )
        stepping = [loop.counter for loop in outer] if len(slots) > 1 else []
        previous_step = [0] * len(stepping)
        for point in points_of(memory.trips()):
            step = [point[counter] for counter in stepping]
            if step != previous_step:
                previous_step = step
                b.fence()
                evaluator = TileEvaluator(formula, self._operands, memory)
            slot = tuple([point[counter] for counter in self.counters])
            if second := pairs.second_of.get(slot):
                below = point | dict(zip(self.counters, second, strict=True))
                words = (evaluator.arguments(formula.term, at) for at in (point, below))
                totals[slot], totals[second] = pairs.add([totals[slot], totals[second]], *words)
            elif slot not in pairs.second_of.values():
                totals[slot] = self._updated(memory, evaluator, point, totals[slot])
        return list(totals.values())

    def _updated(
        self, memory: TileMemory, evaluator: TileEvaluator, point: Point, total: Value
    ) -> Value:
        b, formula = memory.b, self._nest.formula
        term = formula.steps[formula.term]
        if (
            isinstance(term, Apply)
            and term.function in CPU_INSTRUCTIONS
            and self._nest.reducer == "sum"
        ):
            updated = add_dot(b, term.function, total, evaluator.arguments(formula.term, point))
        elif total.type.is_float and fused_factors(self._graph, self._nest):
            updated = b.op("fma", *evaluator.arguments(formula.term, point), total)
        else:
            updated = self.combined(memory, total, evaluator.value(formula.term, point))
        # Padding with zeros would be wrong for max and for sum(exp), so idle lanes are skipped.
        if self.lane_reduction and (mask := memory.mask(point)):
            return b.op("select", mask, updated, total)
        return updated

    def in_order(
        self, memory: TileMemory, slots: Sequence[Slot], values: Sequence[Value]
    ) -> list[Value]:
        """Gives accumulators that `add_terms` has finished, each with the results of its own slot."""
        return self._pairs(memory, slots).in_order(dict(zip(slots, values, strict=True)))

    def fold(
        self,
        memory: TileMemory,
        slots: Sequence[Slot],
        values: Sequence[Value],
        inner: Sequence[Value],
    ) -> list[Value]:
        """Adds the whole formula to each accumulator, now that its `inner` sum is known."""
        b, formula = memory.b, self._nest.formula
        evaluator, first = (
            TileEvaluator(formula, self._operands, memory),
            points_of(memory.trips())[0],
        )
        last, folded = len(formula.steps) - 1, []
        for slot, total, block in zip(slots, values, inner, strict=True):
            point = first | dict(zip(self.counters, slot, strict=True))
            evaluator.set_inner_sum(point, block)
            if total.type.is_float and formula.is_product(last):
                folded.append(b.op("fma", *evaluator.arguments(last, point), total))
            else:
                folded.append(b.op("add", total, evaluator.value(last, point)))
        return folded

    def _pairs(self, memory: TileMemory, slots: Sequence[Slot]) -> RowPairs:
        return RowPairs(memory.b, self._nest, self._nest.formula.term, self.counters, slots)
