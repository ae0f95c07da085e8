"""Emits what one thread does in a reduction: it accumulates, meets its partners, and stores."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from codegen.cuda.barriers import announce
from codegen.cuda.formulas import ThreadEvaluator
from codegen.cuda.functions import apply_on_gpu
from codegen.cuda.matrices import Products, deferred_registers, traded
from codegen.cuda.memory import THREAD, Slots, ThreadMemory, Values
from codegen.cuda.operands import handed_values
from codegen.cuda.softmax import RunningSoftmax, initial_rows
from codegen.ir import Address, Literal, Type, Value
from codegen.lowering.evaluator import Point, identity, points_of
from codegen.lowering.multiply_adds import fused_factors
from tensor_ir.dtypes import arithmetic_dtype
from tensor_ir.expression import COMBINERS, Read
from tensor_ir.plan.gpu.access import is_panel, trading_lanes
from tensor_ir.plan.gpu.plan import GpuPlan, exchange_buffer
from tensor_ir.plan.nest import Nest, Storage
from tensor_ir.softmax import SOFTMAX_REDUCERS
from tensor_ir.targets.gpu import WARP_THREADS


class _State(NamedTuple):
    """What a reduction carries around its loops."""

    accumulators: Slots
    extra: Values  # the rows of a softmax, or the fragments of deferred products

    def flat(self) -> Values:
        return [*self.accumulators.values(), *self.extra]


def initial_state(plan: GpuPlan, nest: Nest) -> Values:
    """Gives the values that a reduction's loops carry, as they start."""
    kind, results = Type(plan.graph.dtypes[nest.name]), plan.tiles[nest.name].results
    if nest.reducer in SOFTMAX_REDUCERS:
        return [*[Literal(kind, 0.0)] * results, *initial_rows(plan, nest)]
    return [*[identity(nest, kind)] * results, *deferred_registers(plan, nest)]


class ThreadReduction:
    """One thread's share of a reduction's tile, at one place in the loops.

    A nest calls `accumulate` inside its loops and `finish` after them, with the values that those
    carry. `active` is false in the threads that the nest has no work for.
    """

    def __init__(self, memory: ThreadMemory, active: Value | None) -> None:
        self._memory, self._active, self._b = memory, active, memory.b
        self._plan, self._nest, self._tile = memory.plan, memory.nest, memory.tile
        self._is_softmax = self._nest.reducer in SOFTMAX_REDUCERS

    def accumulate(self, carried: Values) -> Values:
        """Combines the tile's terms into what the loops carry, and gives the new values."""
        announce(self._b, (read.tensor for read in self._nest.formula.reads))
        return self._where_active(self._accumulated, carried)

    def finish(self, carried: Values) -> None:
        """Combines the accumulators of the threads that share a result, and stores it.

        Threads of one warp exchange them by shuffles, and warps through shared memory. The first of the
        threads applies the epilogue.
        """
        b, nest, memory = self._b, self._nest, self._memory
        if len(carried) > self._tile.results:
            carried = self._where_active(self._completed, carried)
        values = carried[: self._tile.results]
        for bit in (bit for bit in self._tile.reducing_bits if bit < WARP_THREADS):
            values = [self._combine(x, memory.from_lane(x, bit)) for x in values]
        thread, is_first = memory.integers.counters[THREAD], None
        if self._tile.reducing_bits:
            is_first = b.op("eq", b.op("and", thread, sum(self._tile.reducing_bits)), 0)
        if self._tile.reduces_across_warps:
            self._post(values)
        late = (
            {read.tensor for read in nest.epilogue.reads} - {nest.name} if nest.epilogue else set()
        )
        if self._plan.buffers[nest.write.tensor].storage is Storage.REGISTERS:
            announce(b, late)
            self._hand_over(values)
        else:
            announce(b, late | {exchange_buffer(nest.name)}, {nest.write.tensor})
            b.branch(b.all_of([self._active, is_first]), lambda: self._store(values))

    def _where_active(self, change: Callable[[_State], _State], carried: Values) -> Values:
        """Applies a change to what the loops carry, in the threads that have work."""
        count = self._tile.results
        state = _State(self._memory.slots(carried[:count]), carried[count:])
        return self._b.branch(self._active, lambda: change(state).flat(), lambda: carried)

    def _combine(self, left: Value, right: Value) -> Value:
        return apply_on_gpu(self._b, COMBINERS[str(self._nest.reducer)], [left, right])

    def _accumulated(self, state: _State) -> _State:
        """Emits an active thread's updates, on tensor cores or one point at a time."""
        memory, accumulators = self._memory, state.accumulators
        if self._is_softmax:
            softmax = RunningSoftmax(memory, accumulators, state.extra)
            softmax.accumulate()
            return _State(accumulators, softmax.rows)
        if self._tile.matrix:
            handed = handed_values(memory, fill=0.0)
            return _State(accumulators, Products(memory, accumulators, handed).add(state.extra))
        self._add_points(accumulators)
        return state

    def _completed(self, state: _State) -> _State:
        """Brings the accumulators up to date with what else the loops carried."""
        if self._is_softmax:
            RunningSoftmax(self._memory, state.accumulators, state.extra).normalise()
        else:
            Products(self._memory, state.accumulators).add_deferred(state.extra)
        return state

    def _add_points(self, accumulators: Slots) -> None:
        b, nest, memory = self._b, self._nest, self._memory
        evaluator = ThreadEvaluator(nest.formula, memory)
        factors = fused_factors(self._plan.graph, nest)
        guarded = self._guarded_axes(factors)
        for point in memory.points:
            slot = memory.slot(point)
            if factors:
                updated = b.op("fma", *evaluator.values(factors, point), accumulators[slot])
            else:
                updated = self._combine(accumulators[slot], evaluator.result(point))
            if (inside := memory.inside(guarded, point)) is not None:
                updated = b.op("select", inside, updated, accumulators[slot])
            accumulators[slot] = updated

    def _guarded_axes(self, factors: tuple[int, ...]) -> list[str]:
        """Gives the reduced axes past whose end the terms must be skipped.

        An axis needs no guard if both factors are panels along it, since the term is then zero times
        zero.
        """
        steps = [self._nest.formula.steps[number] for number in factors]
        panels = [s for s in steps if isinstance(s, Read) and is_panel(self._plan, s.tensor)]
        reduced = (axis.name for axis in self._plan.graph.stage[self._nest.name].reduced)
        return [axis for axis in reduced if sum(axis in p.variables() for p in panels) < 2]

    def _store(self, values: Values) -> Values:
        """Stores the finished results, after the lanes have traded them if that widens the stores."""
        memory = self._memory
        totals = memory.slots(
            self._collected(values) if self._tile.reduces_across_warps else values
        )
        if (lanes := trading_lanes(self._plan, self._nest)) > 1:
            totals = traded(memory, totals, lanes)
            memory = memory.for_tile(self._tile.as_stored(lanes))
        return memory.store(points_of(memory.result_trips), self._results(memory, totals))

    def _results(self, memory: ThreadMemory, totals: Slots) -> Callable[[Point], Value]:
        """Gives the function that applies any epilogue to the total at a point."""

        def total(point: Point) -> Value:
            return totals[memory.slot(point)]

        epilogue = self._nest.epilogue
        return ThreadEvaluator(epilogue, memory, total).result if epilogue else total

    def _hand_over(self, values: Values) -> None:
        """Keeps the finished results in registers, where the next product finds them."""
        memory, write = self._memory, self._nest.write
        points, result = points_of(memory.result_trips), self._results(memory, memory.slots(values))
        kind = Type(
            arithmetic_dtype(self._plan.buffers[write.tensor].dtype, self._plan.graph.dtype)
        )
        results = self._b.branch(
            self._active,
            lambda: list(map(result, points)),
            lambda: [Literal(kind, 0)] * len(points),
        )
        keys = (self._tile.held_offsets(map(str, write.indices), point) for point in points)
        memory.registers[write.tensor] = dict(zip(keys, results, strict=True))

    def _exchange_slot(self, number: int, partner: int = 0) -> Address:
        """Gives the place in shared memory for an accumulator of this thread, or of one `partner` later."""
        reference = self._memory.references[exchange_buffer(self._nest.name)]
        thread = self._memory.integers.counters[THREAD]
        return Address(reference, thread, number * self._tile.threads + partner)

    def _post(self, values: Values) -> None:
        """Writes each warp's totals to shared memory, for the other warps to read."""
        b, thread = self._b, self._memory.integers.counters[THREAD]
        announce(b, (), {exchange_buffer(self._nest.name)})
        in_warp = sum(bit for bit in self._tile.reducing_bits if bit < WARP_THREADS)
        leads = b.op("eq", b.op("and", thread, in_warp), 0) if in_warp else None
        # An idle thread posts too, as its partners count on the identity that it holds.
        posts = b.all_of([leads, b.op("lt", thread, self._tile.threads)])
        for number, value in enumerate(values):
            b.store(self._exchange_slot(number), value, posts)

    def _collected(self, values: Values) -> Values:
        """Combines the thread's own totals with those that its partners in other warps posted."""
        bits = [(0, bit) for bit in self._tile.reducing_bits if bit >= WARP_THREADS]
        partners = [sum(chosen) for chosen in itertools.product(*bits)][1:]
        totals = list(values)
        for number, partner in itertools.product(range(len(totals)), partners):
            posted = self._b.load(self._exchange_slot(number, partner), 1)
            totals[number] = self._combine(totals[number], posted)
        return totals
