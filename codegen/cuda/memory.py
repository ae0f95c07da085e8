"""Emits one GPU thread's loads and stores, which are guarded at the edges and up to 16 bytes wide."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from codegen.builder import Builder, index
from codegen.ir import Address, BufferRef, Value
from codegen.lowering.conversions import narrowed
from codegen.lowering.evaluator import Point, points_of
from codegen.lowering.integers import Integers
from tensor_ir.expression import Read
from tensor_ir.index import Index
from tensor_ir.plan.gpu.access import Access, borders_of, plan_access
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import Buffer, Nest
from tensor_ir.targets.gpu import ACCESS_BYTES
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

Values: TypeAlias = Sequence[Value]
# A thread's accumulators. Their keys are the counters of the held digits that do not reduce, in order.
Slots: TypeAlias = dict[tuple[int, ...], Value]

THREAD = "thread"  # the counter that holds a thread's number in its block

_SWIZZLED_RUNS = 8  # after so many runs, the pattern of `Buffer.swizzle` repeats


@dataclass
class ThreadMemory:
    """Loads and stores for a thread at one place in a nest. `limits` says where each axis ends there."""

    plan: GpuPlan
    nest: Nest
    references: Mapping[str, BufferRef]
    integers: Integers
    limits: Mapping[str, Value]
    tile: Tile
    # What products hand over: by tensor, and then by each element's `Tile.held_offsets`.
    registers: dict[str, dict[tuple[int, ...], Value]]
    _accesses: dict[Read, Access] = field(default_factory=dict, init=False)

    @property
    def b(self) -> Builder:
        return self.integers.builder

    @cached_property
    def points(self) -> list[Point]:
        """Every element that the thread holds."""
        return points_of({digit.counter: digit.trips for digit in self.tile.held})

    @cached_property
    def result_trips(self) -> dict[str, int]:
        """The trips of the held digits that do not reduce, by counter."""
        return {digit.counter: digit.trips for digit in self.tile.held if not digit.reduces}

    def slot(self, point: Point) -> tuple[int, ...]:
        return tuple([point[counter] for counter in self.result_trips])

    def slots(self, values: Values) -> Slots:
        keys = itertools.product(*map(range, self.result_trips.values()))
        return dict(zip(keys, values, strict=True))

    def from_lane(self, value: Value, bit: int) -> Value:
        """Gives what the thread whose number differs in this bit has for `value`. All lanes must ask."""
        return self.b.intrinsic("shuffle_xor", value, constants=[bit], results=[value.type])[0]

    def for_tile(self, tile: Tile) -> "ThreadMemory":
        """Gives the loads and stores at the same place, for another way to share the nest's tile."""
        digits = thread_digits(self.b, tile, self.integers.counters[THREAD])
        trips, counters = (
            {**self.integers.trips, **tile.trips},
            {**self.integers.counters, **digits},
        )
        return replace(self, tile=tile, integers=Integers(self.b, trips, counters))

    def access(self, read: Read) -> Access:
        if read not in self._accesses:
            self._accesses[read] = plan_access(self.plan, self.nest, read, self.tile)
        return self._accesses[read]

    def inside(self, axes: Iterable[str], point: Point, in_panel: bool = False) -> Value | None:
        """Gives the condition that a point lies in the nest's range along `axes`, or None if it always
        does.

        With `in_panel`, the bound is the whole box of the panel that the nest fills.
        """
        tile, tests = self.tile, []
        for axis in axes:
            covered, offset = self.nest.space.ranges[axis], tile.offsets[axis]
            is_in_tile = any(digit.axis == axis for digit in tile.spread + tile.held)
            if not (is_in_tile or self.nest.is_pack or covered.limits):
                continue  # the loops that walk it stop in time
            fixed = {counter: Index((), at) for counter, at in point.items()}
            last = offset.substitute(fixed).bounds(tile.trips)[1]
            shortest = 0 if covered.limits else covered.lengths[-1]
            if last >= (covered.size if in_panel else shortest):
                limit = index(covered.size) if in_panel else self.limits[axis]
                tests.append(self.b.op("lt", self.integers.value(offset, point), limit))
        return self.b.all_of(tests)

    def readable(self, read: Read, point: Point) -> Value | None:
        """Gives the condition that a read's element exists, and that the thread has any use for it."""
        positions, tests = self.tile.positions, []
        for test in borders_of(self.plan, self.nest, read):
            place = self.integers.value(test.index.substitute(positions), point)
            tests.append(self.b.op(test.comparison, place, 0))
        return self.b.all_of([self.inside(self.access(read).guarded, point), *tests])

    def address(self, buffer: Buffer, element: Index, point: Point) -> Address:
        """Gives the address of a buffer's element at a point, after the buffer's swizzle if it has one."""
        reference, parts = self.references[buffer.name], self.integers.parts(element, point)
        if not buffer.swizzle:
            return Address(reference, parts.base, parts.offset)
        # The pattern repeats, so whole periods stay outside it, where they remain constant offsets.
        b, period = self.b, _SWIZZLED_RUNS * buffer.swizzle
        whole = Index(tuple(term for term in element.terms if term[1] % period == 0))
        outer, inner = (self.integers.parts(part, point) for part in (whole, element - whole))
        plain = b.op("add", inner.base, inner.offset % period)
        run = b.op("mod", b.op("div", plain, buffer.swizzle), _SWIZZLED_RUNS)
        mixed = b.op("xor", plain, b.op("mul", run, ACCESS_BYTES // DTYPE_BYTES[buffer.dtype]))
        offset = outer.offset + inner.offset // period * period
        return Address(reference, b.op("add", outer.base, mixed), offset)

    def load(self, read: Read, point: Point) -> Value:
        """Gives a read's element as it is stored, or 0 where it is not `readable`.

        The points of one wide access ask for the same load, which the builder emits once.
        """
        access = self.access(read)
        trip = point[access.counter] % access.span if access.width > 1 else 0
        first = point | {access.counter: point[access.counter] - trip} if trip else point
        address = self.address(access.buffer, access.address, first)
        loaded = self.b.load(address, access.width, self.readable(read, first))
        return self.b.shuffle([loaded], [trip // access.repeats]) if access.width > 1 else loaded

    def store(
        self,
        points: Sequence[Point],
        value_at: Callable[[Point], Value],
        wanted: Value | None = None,
    ) -> Sequence[Value]:
        """Writes the nest's result. It asks for each value only just before it is stored."""
        b, access = self.b, self.access(self.nest.write)
        for first in runs(points, access.counter, access.width):
            run = [first]
            run += [
                first | {access.counter: first[access.counter] + n} for n in range(1, access.width)
            ]
            values = [narrowed(b, value_at(point), access.buffer.dtype) for point in run]
            mask = b.all_of([wanted, self.writable(first)])
            address = self.address(access.buffer, access.address, first)
            b.store(address, b.join(values) if access.width > 1 else values[0], mask)
        return ()

    def writable(self, point: Point) -> Value | None:
        """Gives the condition that the nest stores at a point. A pack also stores past the edges."""
        return self.inside(self.nest.write.variables(), point, in_panel=self.nest.is_pack)


def digit_of(b: Builder, number: Value, stride: int, radix: int) -> Value:
    """Gives `number // stride % radix`."""
    return b.op("mod", b.op("div", number, stride), radix) if radix > 1 else index(0)


def thread_digits(b: Builder, tile: Tile, thread: Value) -> dict[str, Value]:
    """Gives a thread's place in a tile, as a value for the counter of each spread digit."""
    return {d.counter: digit_of(b, thread, d.stride, d.radix) for d in tile.spread}


def runs(points: Sequence[Point], counter: str, width: int) -> list[Point]:
    """Gives the first point of each run of `width` points along `counter`."""
    return [point for point in points if width == 1 or point[counter] % width == 0]
