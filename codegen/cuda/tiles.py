"""Emits what one thread does at the tile of a nest: it computes, accumulates, reduces or copies."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from codegen.builder import TRUE, index
from codegen.cuda.formulas import ThreadEvaluator, apply_on_gpu
from codegen.cuda.matrices import multiply
from codegen.cuda.memory import THREAD, ThreadMemory, runs
from codegen.ir import Address, Literal, Phase, Type, Value
from codegen.lowering.evaluator import Point, points_of
from codegen.lowering.multiply_adds import fused_factors
from tensor_ir.expression import COMBINERS, Read
from tensor_ir.plan.gpu.access import asynchronous_width, is_panel, is_plain_copy
from tensor_ir.plan.gpu.plan import exchange_buffer
from tensor_ir.plan.loops import crosses_threads
from tensor_ir.targets.gpu import WARP_THREADS
from tilewright_runtime.tensors import DTYPE_BYTES

Values: TypeAlias = Sequence[Value]


class ThreadTile:
    """One thread's share of a nest's tile, at one place in the loops.

    A nest that does not reduce calls `compute`, or `fetch` and then `deliver` if it is a pack that runs
    ahead. A reduction calls `accumulate` inside its loops and `finish` after them. `active` is false in
    the threads that the nest has no work for.
    """

    def __init__(self, memory: ThreadMemory, active: Value | None) -> None:
        self._memory, self._active, self._b = memory, active, memory.b
        self._plan, self._nest = memory.plan, memory.nest
        self._tile = self._plan.tiles[self._nest.name]
        self._points = points_of({digit.counter: digit.trips for digit in self._tile.held})
        self._spatial = {d.counter: d.trips for d in self._tile.held if not d.reduces}

    def compute(self) -> None:
        """Computes and stores the tile of a nest that does not reduce."""
        nest = self._nest
        reads = {read.tensor for read in nest.reads}
        own = [] if nest.is_pack else self._plan.graph.stage[nest.name].dependences
        if not any(crosses_threads(nest.space.loops, dependence) for dependence in own):
            reads.discard(nest.write.tensor)
        self.announce(reads, {nest.write.tensor})
        if nest.is_pack:  # all loads first, so that they are in flight together
            self.deliver(self.fetch(None))
        else:
            evaluator = ThreadEvaluator(nest.formula, self._memory)
            self._b.branch(self._active, lambda: self._memory.store(self._points, evaluator.result))

    def fetch(self, wanted: Value | None) -> Values:
        """Does the first half of a pack, where `wanted` holds.

        It starts asynchronous copies and gives nothing, or else gives the elements in registers.
        """
        b, memory, nest = self._b, self._memory, self._nest
        condition = b.all_of([wanted, self._active])
        source = nest.formula.steps[0]
        is_plain = isinstance(source, Read) and is_plain_copy(self._plan, nest)
        if isinstance(source, Read) and (width := self._asynchronous_width()):
            return b.branch(condition, lambda: self._copy_asynchronously(source, width))

        def values() -> Values:
            if is_plain:
                return [memory.load(nest.formula.reads[0], point) for point in self._points]
            evaluator, axes = ThreadEvaluator(nest.formula, memory), nest.write.variables()
            results = ((evaluator.result(p), memory.inside(axes, p)) for p in self._points)
            return [x if inside is None else b.op("select", inside, x, 0) for x, inside in results]

        if is_plain:
            scalar = memory.references[nest.name].dtype
        elif self._plan.buffers[nest.name].dtype == "int32":
            scalar = "int32"
        else:
            scalar = self._plan.graph.dtype
        return b.branch(condition, values, lambda: [Literal(Type(scalar), 0)] * len(self._points))

    def deliver(self, fetched: Values) -> None:
        """Does the second half of a pack, which writes to the panel what `fetch` gave."""
        if fetched:
            held = {tuple(p.values()): x for p, x in zip(self._points, fetched, strict=True)}
            self._memory.store(self._points, lambda p: held[tuple(p.values())], self._active)

    def accumulate(self, values: Values) -> Values:
        """Combines the tile's terms into the accumulators `values`, and gives the new ones."""
        self.announce({read.tensor for read in self._nest.formula.reads}, set())
        return self._b.branch(self._active, lambda: self._accumulated(values), lambda: values)

    def finish(self, values: Values) -> None:
        """Combines the accumulators of the threads that share a result, and stores it.

        Threads of one warp exchange them by shuffles, and warps through shared memory. The first of the
        threads applies the epilogue.
        """
        b, nest, memory = self._b, self._nest, self._memory
        for bit in (bit for bit in self._tile.reducing_bits if bit < WARP_THREADS):
            others = [
                b.intrinsic("shuffle_xor", x, constants=[bit], results=[x.type])[0] for x in values
            ]
            values = list(map(self._combine, values, others))
        thread, is_first = memory.integers.counters[THREAD], None
        if self._tile.reducing_bits:
            is_first = b.op("eq", b.op("and", thread, sum(self._tile.reducing_bits)), 0)
        if self._tile.reduces_across_warps:
            self._post(values)
        late = (
            {read.tensor for read in nest.epilogue.reads} - {nest.name} if nest.epilogue else set()
        )
        self.announce(late | {exchange_buffer(nest.name)}, {nest.write.tensor})

        def store() -> Values:
            totals = self._collected(values) if self._tile.reduces_across_warps else values
            at_slot = dict(zip(self._slots(), totals, strict=True))

            def total(point: Point) -> Value:
                return at_slot[tuple(point[counter] for counter in self._spatial)]

            result = (
                ThreadEvaluator(nest.epilogue, memory, total).result if nest.epilogue else total
            )
            return memory.store(points_of(self._spatial), result)

        b.branch(b.all_of([self._active, is_first]), store)

    def announce(self, reads: set[str], writes: set[str]) -> None:
        """Says which buffers the block uses next, so that a barrier can be placed if one is needed."""
        self._b.mark(Phase(frozenset(reads), frozenset(writes)))

    def _slots(self) -> list[tuple[int, ...]]:
        """Lists the keys of the accumulators, which are the counters of the digits that do not reduce."""
        return list(itertools.product(*map(range, self._spatial.values())))

    def _combine(self, left: Value, right: Value) -> Value:
        return apply_on_gpu(self._b, COMBINERS[str(self._nest.reducer)], [left, right])

    def _accumulated(self, values: Values) -> Values:
        """Emits an active thread's updates, on tensor cores or one point at a time."""
        b, nest, memory = self._b, self._nest, self._memory
        accumulators = dict(zip(self._slots(), values, strict=True))
        if self._tile.matrix:
            multiply(memory, self._tile.matrix, accumulators)
            return list(accumulators.values())
        evaluator = ThreadEvaluator(nest.formula, memory)
        factors = fused_factors(self._plan.graph, nest)
        guarded = self._guarded_axes(factors)
        for point in self._points:
            slot = tuple([point[counter] for counter in self._spatial])
            if factors:
                steps = evaluator.steps(point, -1)
                updated = b.op("fma", steps[factors[0]], steps[factors[1]], accumulators[slot])
            else:
                updated = self._combine(accumulators[slot], evaluator.result(point))
            if (inside := memory.inside(guarded, point)) is not None:
                updated = b.op("select", inside, updated, accumulators[slot])
            accumulators[slot] = updated
        return list(accumulators.values())

    def _guarded_axes(self, factors: tuple[int, ...]) -> list[str]:
        """Gives the reduced axes past whose end the terms must be skipped.

        An axis needs no guard if both factors are panels along it, since the term is then zero times
        zero.
        """
        steps = [self._nest.formula.steps[number] for number in factors]
        panels = [s for s in steps if isinstance(s, Read) and is_panel(self._plan, s.tensor)]
        reduced = (axis.name for axis in self._plan.graph.stage[self._nest.name].reduced)
        return [axis for axis in reduced if sum(axis in p.variables() for p in panels) < 2]

    def _exchange_slot(self, number: int, partner: int = 0) -> Address:
        """Gives the place in shared memory for an accumulator of this thread, or of one `partner` later."""
        reference = self._memory.references[exchange_buffer(self._nest.name)]
        thread = self._memory.integers.counters[THREAD]
        return Address(reference, thread, number * self._tile.threads + partner)

    def _post(self, values: Values) -> None:
        """Writes each warp's totals to shared memory, for the other warps to read."""
        self.announce(set(), {exchange_buffer(self._nest.name)})
        b, thread = self._b, self._memory.integers.counters[THREAD]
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

    def _asynchronous_width(self) -> int:
        """Gives the elements in each asynchronous copy, or 0 if the pack cannot use such copies."""
        source, panel = map(self._memory.access, (self._nest.formula.reads[0], self._nest.write))
        return asynchronous_width(self._plan, self._nest, source, panel)

    def _copy_asynchronously(self, read: Read, width: int) -> Values:
        """Starts copies from global memory to the panel, with zeros for elements that do not exist."""
        b, memory = self._b, self._memory
        source, panel = memory.access(read), memory.access(self._nest.write)
        size_bytes = width * DTYPE_BYTES[panel.buffer.dtype]
        for point in runs(self._points, source.counter, width):
            origin = memory.address(source.buffer, source.address, point)
            exists = memory.readable(read, point)
            if exists is not None:  # nothing is read then, but the address must still be a real one
                element = b.op("add", origin.base, origin.offset)
                origin = Address(origin.buffer, b.op("select", exists, element, index(0)))
            flags = [TRUE if flag is None else flag for flag in (exists, memory.writable(point))]
            destination = memory.address(panel.buffer, panel.address, point)
            b.intrinsic("copy_async", destination, origin, *flags, constants=[size_bytes])
        return ()
