"""Emits the serial loops of a GPU nest, which all threads of a block run in step."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from codegen.builder import Builder, index
from codegen.cuda.barriers import BARRIER, announce
from codegen.cuda.memory import THREAD, ThreadMemory, Values, thread_digits
from codegen.cuda.reductions import ThreadReduction, initial_state
from codegen.cuda.tiles import ThreadTile
from codegen.ir import BufferRef, Exit, Value
from codegen.lowering.integers import Integers
from tensor_ir.index import Index
from tensor_ir.plan.gpu.access import turn_counter
from tensor_ir.plan.gpu.masks import grows_with_blocks, trip_bounds
from tensor_ir.plan.gpu.plan import GpuPlan, may_end_early
from tensor_ir.plan.nest import Nest

_Counters = Mapping[str, Value]


class _Trips(NamedTuple):
    """The trips that a loop runs at one place: a `number` of them, from `first` on."""

    first: Value
    number: Value


@dataclass(frozen=True)
class KernelContext:
    """Holds what all the nests of one launch share while they are lowered."""

    plan: GpuPlan
    b: Builder
    references: Mapping[str, BufferRef]
    trips: Mapping[str, int]  # of every counter
    threads: int
    registers: dict[str, dict[tuple[int, ...], Value]] = field(default_factory=dict)


class NestLowering:
    """Emits the serial loops of one nest, with the producers and packs that are placed in them.

    `sums` are a reduction's accumulators, with all else that it carries, while the loops are inside them.
    Elsewhere they are None.
    """

    def __init__(self, kernel: KernelContext, nest: Nest) -> None:
        self._kernel, self._nest, self._b = kernel, nest, kernel.b
        self._space, self._tile = nest.space, kernel.plan.tiles[nest.name]
        self._children = [(depth, NestLowering(kernel, child)) for depth, child in nest.children]
        self._copies = kernel.plan.buffers[nest.write.tensor].copies

    def emit_launch(self, sizes: _Counters, block: Value, thread: Value) -> Values:
        """Emits the nest as a whole kernel, given the call's sizes and the block's and thread's numbers."""
        b, plan, counters = self._b, self._kernel.plan, {**sizes, THREAD: thread}
        integers = Integers(b, self._kernel.trips, sizes)
        trips = [integers.size(size) for size in plan.geometries[self._nest.name].trips]

        def product(factors: Values) -> Value:
            return functools.reduce(functools.partial(b.op, "mul"), [index(1), *factors])

        if grows_with_blocks(plan.graph, self._nest):
            block = b.op("sub", b.op("sub", product(trips), 1), block)
        for number, loop in enumerate(self._space.parallel):
            counters[loop.counter] = index(0)
            if loop.trips > 1:
                counters[loop.counter] = b.op(
                    "mod", b.op("div", block, product(trips[number + 1 :])), trips[number]
                )
        for axis, covered in self._space.ranges.items():  # the last group of blocks may have spares
            offset = self._space.offset(axis, len(trips))
            is_cut = covered.limits and axis in self._nest.write.variables()
            if is_cut or offset.bounds(self._kernel.trips)[1] >= covered.size:
                b.mark(Exit(b.op("le", self._limit(axis, counters), self._value(offset, counters))))
        self._walk(len(trips), counters, None)
        return ()

    def _value(self, expression: Index, counters: _Counters) -> Value:
        return Integers(self._b, self._kernel.trips, counters).value(expression, {})

    def _limit(self, axis: str, counters: _Counters) -> Value:
        """Gives how many elements of an axis the nest covers here."""
        covered = self._space.ranges[axis]
        size: Value = index(covered.size)
        ends = (self._value(end, counters) for end in (*covered.ends, *covered.limits))
        return functools.reduce(functools.partial(self._b.op, "min"), ends, size)

    def _at_tile(self, counters: _Counters) -> tuple[ThreadMemory, Value | None]:
        """Works out the thread's place in the tile, and whether it has any work there."""
        kernel, b, tile, thread = self._kernel, self._b, self._tile, counters[THREAD]
        digits = thread_digits(b, tile, thread)
        busy = [b.op("lt", digits[d.counter], d.trips) for d in tile.spread if d.radix > d.trips]
        if tile.threads < kernel.threads:
            busy.append(b.op("lt", thread, tile.threads))
        integers = Integers(b, kernel.trips, {**counters, **digits})
        limits = {axis: self._limit(axis, counters) for axis in self._space.ranges}
        memory = ThreadMemory(
            kernel.plan, self._nest, kernel.references, integers, limits, tile, kernel.registers
        )
        return memory, b.all_of(busy)

    def _walk(self, depth: int, counters: _Counters, sums: Values | None) -> Values:
        """Emits the nests placed at `depth`, any accumulators that start there, and the loops inside."""
        nest = self._nest
        for child_depth, child in self._children:
            if child_depth == depth and child._copies == 1:
                child._walk(0, counters, None)
        if nest.reducer and depth == self._space.tile_depth:
            totals = self._loop(depth, counters, initial_state(self._kernel.plan, nest))
            ThreadReduction(*self._at_tile(counters)).finish(totals)
            return ()
        return self._loop(depth, counters, sums)

    def _loop(self, depth: int, counters: _Counters, sums: Values | None) -> Values:
        """Emits the serial loop at `depth`, or the tile if there are no more loops."""
        if depth == len(self._space.walking):
            if sums is not None:
                return ThreadReduction(*self._at_tile(counters)).accumulate(sums)
            ThreadTile(*self._at_tile(counters)).compute()
            return ()
        inside = min((at for at, _ in self._children if at > depth), default=0)
        ahead = [child for at, child in self._children if at == inside and child._copies > 1]
        if ahead and self._kernel.plan.pipeline_start(self._nest, inside) == depth:
            return self._pipelined(range(depth, inside), counters, sums, ahead)
        b, loop, trips = self._b, self._space.loops[depth], self._trips(depth, counters)

        def body(counter: Value, carried: Values) -> Values:
            inner = {**counters, loop.counter: b.op("add", trips.first, counter)}
            return self._walk(depth + 1, inner, None if sums is None else carried)

        return b.loop(trips.number, sums or (), body)

    def _trips(self, depth: int, counters: _Counters) -> _Trips:
        """Gives the trips of the loop at `depth` that lie before its edge and are not wholly masked."""
        b, loop = self._b, self._space.loops[depth]
        first: Value = index(0)
        end: Value = index(loop.trips)
        # A pack visits all of its panel, so that what lies past an edge becomes zero.
        if may_end_early(self._space, loop) and not self._nest.is_pack:
            done = self._value(self._space.offset(loop.axis, depth), counters)
            left = b.op("sub", self._limit(loop.axis, counters), done)
            if loop.axis in self._space.ranged:  # with nothing left, it runs once under its guards
                left = b.op("max", left, 1)
            end = b.op("min", b.op("div", b.op("add", left, loop.step - 1), loop.step), end)
        for slope, rest in trip_bounds(self._kernel.plan.graph, self._nest, depth):
            if slope > 0:
                last = b.op("div", b.op("max", self._value(rest * -1, counters), 0), slope)
                end = b.op("min", end, b.op("add", last, 1))
            else:
                hidden = b.op("max", self._value(rest - slope - 1, counters), 0)
                first = b.op("max", first, b.op("div", hidden, -slope))
        if first != index(0):  # a loop runs at least once
            first = b.op("min", first, b.op("sub", end, 1))
        return _Trips(first, b.op("sub", end, first))

    def _pipelined(
        self, depths: range, counters: _Counters, sums: Values | None, packs: list[NestLowering]
    ) -> Values:
        """Emits the loops at `depths` as one, which fetches its panels ahead of their use.

        With n copies of each panel, trip t uses copy t % n while trip t + n - 1 is fetched.

        That copy was last used in trip t - 1, so one barrier a trip is enough.
        """
        b, copies = self._b, packs[0]._copies
        sources = {read.tensor for pack in packs for read in pack._nest.reads}
        outer, *inner = (self._space.loops[depth] for depth in depths)
        first, outer_trips = self._trips(depths.start, counters)
        trips = b.op("mul", outer_trips, math.prod(loop.trips for loop in inner))

        def on_trip(trip: Value) -> _Counters:
            turn = b.op("mod", trip, copies)
            own = {turn_counter(pack._nest.name): turn for pack in packs}
            for loop in reversed(inner):
                trip, own[loop.counter] = (
                    b.op("div", trip, loop.trips),
                    b.op("mod", trip, loop.trips),
                )
            return {**counters, **own, outer.counter: b.op("add", first, trip)}

        def fetch(trip: Value, writes: set[str]) -> list[tuple[ThreadTile, Values]]:
            tiles = [ThreadTile(*pack._at_tile(on_trip(trip))) for pack in packs]
            announce(b, sources, writes)
            fetched = [(tile, tile.fetch(b.op("lt", trip, trips))) for tile in tiles]
            b.intrinsic("commit_copies")
            return fetched

        for trip in range(copies - 1):
            for tile, values in fetch(index(trip), {pack._nest.name for pack in packs}):
                tile.deliver(values)

        def body(trip: Value, carried: Values) -> Values:
            b.intrinsic("wait_for_copies", constants=[copies - 2])
            b.intrinsic(BARRIER.name)
            fetched = fetch(b.op("add", trip, copies - 1), set())
            results = self._walk(depths.stop, on_trip(trip), None if sums is None else carried)
            for tile, values in fetched:
                tile.deliver(values)
            return results

        return b.loop(trips, sums or (), body)
