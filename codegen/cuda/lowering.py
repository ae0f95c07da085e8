"""Lowers a GPU plan. Each launch becomes a grid, whose threads all run the same serial loops.

A nest's block loops become digits of the block's number, and its thread loops digits of the thread's
number. The code is that of one thread, with masks where the CPU has variants of its tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from codegen.builder import Builder, index
from codegen.cuda.barriers import BARRIER, place_barriers
from codegen.cuda.memory import THREAD, ThreadMemory
from codegen.cuda.tiles import ThreadTile, Values
from codegen.ir import Block, BufferRef, Exit, Grid, Module, Type, Value
from codegen.lowering.buffers import buffer_references
from codegen.lowering.conversions import in_memory
from codegen.lowering.evaluator import identity
from codegen.lowering.integers import Integers
from tensor_ir.expression import indices_of
from tensor_ir.index import Index, Wrapped
from tensor_ir.plan.gpu.access import address_of, turn_counter
from tensor_ir.plan.gpu.plan import GpuPlan, exchange_buffer
from tensor_ir.plan.nest import Nest, Storage
from tensor_ir.rounding import ceil_div

_NARROW_LIMIT = 2**30  # a kernel whose indices all stay below this computes them in 32 bits
_HEAVY_ACCUMULATORS = 32  # a thread with so many may take all the registers that it can get
_NO_SLOT = -1  # shared memory is not in the table

_Counters = Mapping[str, Value]


def lower_gpu(plan: GpuPlan) -> Module:
    """Gives the loop IR of a GPU plan, in which `bind` and `run` hold a `Grid` for each launch."""
    outside = {n: b for n, b in plan.buffers.items() if b.storage is not Storage.LOCAL}
    references = buffer_references(plan, outside)
    bind, run = (
        Block([_grid(plan, launch, references) for launch in launches])
        for launches in (plan.bind, plan.run)
    )
    return Module(tuple(references.values()), bind, run)


@dataclass(frozen=True)
class _Kernel:
    """Holds what all the nests of one launch share while they are lowered."""

    plan: GpuPlan
    b: Builder
    references: Mapping[str, BufferRef]
    trips: Mapping[str, int]  # of every counter
    threads: int


def _grid(plan: GpuPlan, launch: Nest, in_global_memory: Mapping[str, BufferRef]) -> Grid:
    """Lowers one launch, with the nests that are placed in it."""
    geometry, nests = plan.geometries[launch.name], list(launch.walk())
    references = dict(in_global_memory)
    for name, offset in geometry.offsets.items():
        buffer = plan.buffers[name]
        references[name] = BufferRef(
            name, in_memory(buffer.dtype), _NO_SLOT, offset, shared_bytes=buffer.size_bytes
        )
    trips = {THREAD: geometry.threads}
    for nest in nests:
        trips |= plan.tiles[nest.name].trips
        trips[turn_counter(nest.name)] = plan.buffers[nest.write.tensor].copies
    kernel = _Kernel(plan, Builder(), references, trips, geometry.threads)
    block, thread, body = kernel.b.kernel(_NestLowering(kernel, launch).emit_launch)
    written = frozenset(name for n in nests for name in (n.write.tensor, exchange_buffer(n.name)))
    used = written | {read.tensor for nest in nests for read in nest.reads}
    largest = max(_magnitude(at, trips) for nest in nests for at in _indices(plan, nest))
    return Grid(
        block,
        thread,
        geometry.blocks,
        geometry.threads,
        geometry.shared_bytes,
        place_barriers(body),
        buffers=tuple(reference for name, reference in references.items() if name in used),
        written=written,
        is_narrow=max(largest, geometry.blocks) < _NARROW_LIMIT,
        may_fill_registers=_may_fill_registers(plan, launch),
    )


def _may_fill_registers(plan: GpuPlan, launch: Nest) -> bool:
    """Tells whether a block is alone on its multiprocessor anyway, or has many accumulators.

    Left alone, ptxas may spill to fit one more block, even where no other block can come.
    """
    geometry, target = plan.geometries[launch.name], plan.target
    is_alone = (
        target.resident_blocks(geometry.threads, 1, geometry.shared_bytes) == 1
        or geometry.blocks <= target.multiprocessors
    )
    return is_alone or any(
        nest.reducer and plan.tiles[nest.name].results >= _HEAVY_ACCUMULATORS
        for nest in launch.walk()
    )


def _indices(plan: GpuPlan, nest: Nest) -> Iterator[Index]:
    """Yields every index that the nest computes."""
    positions = plan.tiles[nest.name].positions
    yield from (at + nest.extents[axis] for axis, at in positions.items())
    for step in (*nest.formula.steps, *(nest.epilogue.steps if nest.epilogue else ())):
        yield from (at.substitute(positions) for at in indices_of(step))
    for read in (*nest.reads, nest.write):
        yield address_of(plan.buffers[read.tensor], read, positions)


def _magnitude(expression: Index, trips: Mapping[str, int]) -> int:
    """Gives a bound on every value that arises while the expression is computed."""
    total = abs(expression.offset)
    for atom, scale in expression.terms:
        if isinstance(atom, Wrapped):
            reach = max(map(abs, atom.bounds(trips)))
            total += abs(scale) * reach + 2 * _magnitude(atom.inner, trips) + 2 * atom.by
        else:
            total += abs(scale) * trips[atom]
    return total


class _NestLowering:
    """Emits the serial loops of one nest, with the producers and packs that are placed in them.

    `sums` are a reduction's accumulators while the loops are inside them, and None elsewhere.
    """

    def __init__(self, kernel: _Kernel, nest: Nest) -> None:
        self._kernel, self._nest, self._b = kernel, nest, kernel.b
        self._space, self._tile = nest.space, kernel.plan.tiles[nest.name]
        self._children = [(depth, _NestLowering(kernel, child)) for depth, child in nest.children]
        self._copies = kernel.plan.buffers[nest.write.tensor].copies

    def emit_launch(self, block: Value, thread: Value) -> Values:
        """Emits the nest as a whole kernel, given the numbers of the block and the thread."""
        b, counters = self._b, {THREAD: thread}
        inner = math.prod(loop.trips for loop in self._space.parallel)
        for loop in self._space.parallel:
            inner //= loop.trips
            counters[loop.counter] = self._digit(block, inner, loop.trips)
        depth = len(self._space.parallel)
        for axis, covered in self._space.ranges.items():  # the last group of blocks may have spares
            offset = self._space.offset(axis, depth)
            if offset.bounds(self._kernel.trips)[1] >= covered.size:
                b.mark(Exit(b.op("le", covered.size, self._value(offset, counters))))
        self._walk(depth, counters, None)
        return ()

    def _digit(self, number: Value, stride: int, radix: int) -> Value:
        """Gives `number // stride % radix`."""
        if radix > 1:
            return self._b.op("mod", self._b.op("div", number, stride), radix)
        return index(0)

    def _value(self, expression: Index, counters: _Counters) -> Value:
        return Integers(self._b, self._kernel.trips, counters).value(expression, {})

    def _limit(self, axis: str, counters: _Counters) -> Value:
        """Gives how many elements of an axis the nest covers here."""
        covered = self._space.ranges[axis]
        size: Value = index(covered.size)
        ends = (self._value(end, counters) for end in covered.ends)
        return functools.reduce(functools.partial(self._b.op, "min"), ends, size)

    def _at_tile(self, counters: _Counters) -> ThreadTile:
        """Works out the thread's place in the tile, and whether it has any work there."""
        kernel, b, thread = self._kernel, self._b, counters[THREAD]
        digits = {d.counter: self._digit(thread, d.stride, d.radix) for d in self._tile.spread}
        busy = [
            b.op("lt", digits[d.counter], d.trips) for d in self._tile.spread if d.radix > d.trips
        ]
        if self._tile.threads < kernel.threads:
            busy.append(b.op("lt", thread, self._tile.threads))
        integers = Integers(b, kernel.trips, {**counters, **digits})
        limits = {axis: self._limit(axis, counters) for axis in self._space.ranges}
        memory = ThreadMemory(kernel.plan, self._nest, kernel.references, integers, limits)
        return ThreadTile(memory, b.all_of(busy))

    def _walk(self, depth: int, counters: _Counters, sums: Values | None) -> Values:
        """Emits the nests placed at `depth`, any accumulators that start there, and the loops inside."""
        nest = self._nest
        for child_depth, child in self._children:
            if child_depth == depth and child._copies == 1:
                child._walk(0, counters, None)
        if nest.reducer and depth == self._space.tile_depth:
            start = identity(nest, Type(self._kernel.plan.graph.dtypes[nest.name]))
            totals = self._loop(depth, counters, [start] * self._tile.results)
            self._at_tile(counters).finish(totals)
            return ()
        return self._loop(depth, counters, sums)

    def _loop(self, depth: int, counters: _Counters, sums: Values | None) -> Values:
        """Emits the serial loop at `depth`, or the tile if there are no more loops."""
        if depth == len(self._space.walking):
            if sums is not None:
                return self._at_tile(counters).accumulate(sums)
            self._at_tile(counters).compute()
            return ()
        b, loop = self._b, self._space.loops[depth]
        trips: Value = index(loop.trips)
        # A pack visits all of its panel, so that what lies past an edge becomes zero.
        if ceil_div(loop.lengths[-1], loop.step) < loop.trips and not self._nest.is_pack:
            done = self._value(self._space.offset(loop.axis, depth), counters)
            left = b.op("sub", self._limit(loop.axis, counters), done)
            trips = b.op("min", b.op("div", b.op("add", left, loop.step - 1), loop.step), trips)
        ahead = [child for at, child in self._children if at == depth + 1 and child._copies > 1]
        if ahead:
            return self._pipelined(depth, counters, sums, trips, ahead)

        def body(counter: Value, carried: Values) -> Values:
            inner = {**counters, loop.counter: counter}
            return self._walk(depth + 1, inner, None if sums is None else carried)

        return b.loop(trips, sums or (), body)

    def _pipelined(
        self, depth: int, counters: _Counters, sums: Values | None, trips: Value, packs: list[_NestLowering]
    ) -> Values:  # fmt: skip
        """Emits a loop that fetches its panels ahead of their use.

        With n copies of each panel, trip t uses copy t % n while trip t + n - 1 is fetched.

        That copy was last used in trip t - 1, so one barrier a trip is enough.
        """
        b, copies = self._b, packs[0]._copies
        sources = {read.tensor for pack in packs for read in pack._nest.reads}

        def on_trip(trip: Value) -> _Counters:
            turn = b.op("mod", trip, copies)
            turns = {turn_counter(pack._nest.name): turn for pack in packs}
            return {**counters, self._space.loops[depth].counter: trip, **turns}

        def fetch(trip: Value, writes: set[str]) -> list[tuple[ThreadTile, Values]]:
            tiles = [pack._at_tile(on_trip(trip)) for pack in packs]
            tiles[0].announce(sources, writes)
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
            results = self._walk(depth + 1, on_trip(trip), None if sums is None else carried)
            for tile, values in fetched:
                tile.deliver(values)
            return results

        return b.loop(trips, sums or (), body)
