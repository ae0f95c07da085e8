"""Emits the loads and stores of a register tile on a CPU.

The instructions depend on the *slope*, which is how far the address moves from one lane to the next:

    0                               one scalar, which is broadcast where it is used
    1                               one vector, masked at an edge
    short, forwards or backwards    for a load, the vectors that it spans and a shuffle
    other, if an unrolled loop      a vector along that loop for each lane, and a transpose in registers
      walks along memory
    anything else                   a gather or a scatter

A vector that may reach into a tensor's padding is masked, and never transposed. The last vector of a
tile whose length is known only at run time is always one masked load or a gather.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from codegen.builder import Builder, index, lane_mask
from codegen.ir import Address, BufferRef, Literal, Type, Value
from codegen.lowering.conversions import narrowed, widened
from codegen.lowering.evaluator import Point
from codegen.lowering.integers import Integers, Parts
from codegen.lowering.shuffles import (
    columns_from_rows,
    picked,
    power_of_two_above,
    rows_from_columns,
)
from tensor_ir.index import Index
from tensor_ir.plan.nest import Loops, is_shuffled_slope
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.cpu import CACHE_LINE_BYTES


class Access(NamedTuple):
    """An access says where one read or write of a nest lands, and how it may be done."""

    buffer: BufferRef
    dtype: str  # of the elements, which the buffer may hold as another scalar's bits
    address: Index  # in counters
    has_slack: bool  # whether a whole vector may be loaded from any element
    prefetch: int = 0  # elements ahead
    stream: bool = False
    is_ordered: bool = False  # each store must land before the next point is computed
    is_padded: bool = False  # some points of a tile may lie outside the buffer
    has_spare_lanes: bool = False  # what lies past a run-time length may be overwritten


@dataclass
class TileMemory:
    """Loads and stores for one variant of a tile, which has `sizes` elements along each of its axes."""

    integers: Integers
    space: Loops
    sizes: Mapping[str, int]
    float_dtype: str
    tail: Value | None = (
        None  # the mask of the last vector, if its length is known only at run time
    )
    _columns: dict[tuple[Access, tuple[int, ...]], list[Value]] = field(default_factory=dict)
    _prefetched: set[tuple[BufferRef, Value, int]] = field(default_factory=set)

    @property
    def b(self) -> Builder:
        return self.integers.builder

    def trips(self) -> dict[str, int]:
        """Gives the trips of each unrolled loop in this variant, by counter."""
        return {
            loop.counter: ceil_div(self.sizes[loop.axis], loop.step) for loop in self.space.unrolled
        }

    def active_lanes(self, point: Point) -> int:
        """Gives how many lanes of the vector at this point lie inside the tile."""
        vector = self.space.vector
        return self.elements_along(vector.axis, point)[1] if vector else 1

    def mask(self, point: Point) -> Value | None:
        """Gives the mask of the lanes at this point that lie inside the tile, or None if all do."""
        if self._is_tail(point):
            return self.tail
        return lane_mask(self.integers.lanes, self.active_lanes(point))

    def _is_tail(self, point: Point) -> bool:
        if self.tail is None or (vector := self.space.vector) is None:
            return False
        return sum(self.elements_along(vector.axis, point)) == self.sizes[vector.axis]

    def elements_along(self, axis: str, point: Point) -> tuple[int, int]:
        """Gives where in the tile a point starts along an axis, and how many elements it has there."""
        vector, own = self.space.vector, (loop for loop in self.space.unrolled if loop.axis == axis)
        first = sum(point[loop.counter] * loop.step for loop in own)
        width = vector.trips if vector and vector.axis == axis else 1
        return first, min(width, self.sizes[axis] - first)

    def load(
        self, access: Access, point: Point, inside: Value | None = None, offset: Value | None = None
    ) -> Value:
        """Loads the operand at a point, widened for arithmetic.

        Lanes that are inactive, or not `inside`, get an unspecified value. `offset` moves the address
        by so many elements. If it is a scalar, the lanes lie as far apart as they would without it.
        """
        b, lanes = self.b, self.integers.lanes
        parts = self.integers.parts(access.address, point)
        if offset is not None and offset.type.lanes == 1:
            parts = parts._replace(base=b.op("add", parts.base, offset))
        elif offset is not None:
            spread = offset if parts.irregular is None else b.op("add", parts.irregular, offset)
            parts = parts._replace(irregular=spread)
        address = Address(access.buffer, parts.base, parts.offset)
        if not parts.slope and parts.irregular is None:
            return self._load(access, self._or_start(address, inside), 1)
        active = self.active_lanes(point)
        self._prefetch(access, parts, for_write=False)
        if inside is not None and inside.type.lanes == 1 and self._is_unmaskable(access, parts):
            address, inside = self._or_start(address, inside), None
        is_regular = parts.irregular is None and inside is None
        if is_regular and parts.slope == 1:
            return self._load(
                access, address, lanes, None if access.has_slack else self.mask(point)
            )
        is_shuffled = parts.irregular is None and is_shuffled_slope(parts.slope)
        if is_shuffled and not self._is_tail(point):
            return self._load_strided(access, address, parts.slope, active, inside)
        if is_regular and not self._is_tail(point):
            may_transpose = offset is None and not access.is_padded
            if may_transpose and (counter := self._contiguous_counter(access)):
                return self._load_transposed(access, point, counter)
        mask = b.all_of([self.mask(point), inside])
        address = self._lanes_address(access, parts)
        return self._load(access, address, lanes, mask and b.splat(mask, lanes))

    def load_run(
        self, access: Access, point: Point, count: int, inside: Value | None
    ) -> Value | None:
        """Loads `count` neighbours for each lane as they lie, or gives None unless all those are in a row.

        If the lanes all have the same ones, it gives those once.
        """
        b, parts = self.b, self.integers.parts(access.address, point)
        if parts.irregular is not None or parts.slope not in (0, count):
            return None
        if inside is not None and inside.type.lanes > 1:
            return None
        address = self._or_start(Address(access.buffer, parts.base, parts.offset), inside)
        if not parts.slope:
            return b.load(address, count)
        lanes = count * self.integers.lanes
        mask: Value | None = lane_mask(lanes, count * self.active_lanes(point))
        if self.tail and self._is_tail(point):
            mask = b.shuffle([self.tail], [lane // count for lane in range(lanes)])
        return b.load(address, lanes, mask)

    def _or_start(self, address: Address, inside: Value | None) -> Address:
        """Gives an address that is the buffer's start unless some lane is `inside`. None is true."""
        if inside is None:
            return address
        b, wanted = self.b, self.b.op("add", address.base, address.offset)
        return Address(address.buffer, b.op("select", b.any_lane(inside), wanted, index(0)))

    def _is_unmaskable(self, access: Access, parts: Parts) -> bool:
        """Says whether a load is of narrow neighbours, which most processors would mask one by one."""
        is_narrow = Type(access.buffer.dtype).bits < Type("int32").bits
        return is_narrow and parts.slope == 1 and parts.irregular is None

    def store(
        self, access: Access, points: list[Point], value_at: Callable[[Point], Value]
    ) -> None:
        """Stores `value_at(point)` for every point.

        It asks for each value only just before it is stored, which keeps few of them alive.
        """
        b, lanes = self.b, self.integers.lanes
        slope = access.address.slope(self.integers.lane_counter)
        counter = None  # of the unrolled loop that the stores are transposed with, if any
        if slope not in (0, 1, None) and not access.is_ordered:
            counter = self._contiguous_counter(access)

        def vector_at(point: Point) -> Value:
            return b.splat(value_at(point), 1 if slope == 0 else lanes)

        for point in points:
            parts, active = self.integers.parts(access.address, point), self.active_lanes(point)
            if counter is None or self._is_tail(point):
                is_whole = slope == 1 and access.has_spare_lanes and self._is_tail(point)
                mask = None if slope == 0 or is_whole else self.mask(point)
                self._prefetch(access, parts, for_write=True)
                self._store(access, self._lanes_address(access, parts), vector_at(point), mask)
            elif point[counter] % lanes == 0:
                count = min(lanes, self.trips()[counter] - point[counter])
                columns = [vector_at(point | {counter: point[counter] + n}) for n in range(count)]
                for lane, row in enumerate(rows_from_columns(b, columns, active)):
                    address = Address(access.buffer, parts.base, parts.offset + lane * parts.slope)
                    self._store(access, address, row, lane_mask(row.type.lanes, count))

    def _load(
        self, access: Access, address: Address, lanes: int, mask: Value | None = None
    ) -> Value:
        return widened(self.b, self.b.load(address, lanes, mask), access.dtype, self.float_dtype)

    def _store(self, access: Access, address: Address, value: Value, mask: Value | None) -> None:
        self.b.store(address, narrowed(self.b, value, access.dtype), mask, access.stream)

    def _prefetch(self, access: Access, parts: Parts, for_write: bool) -> None:
        """Prefetches once for each cache line that the tile's contiguous accesses start in."""
        line = (
            access.buffer,
            parts.base,
            parts.offset * Type(access.buffer.dtype).bits // (8 * CACHE_LINE_BYTES),
        )
        if access.prefetch and parts.slope == 1 and line not in self._prefetched:
            self._prefetched.add(line)
            self.b.prefetch(
                Address(access.buffer, parts.base, parts.offset + access.prefetch), for_write
            )

    def _lanes_address(self, access: Access, parts: Parts) -> Address:
        """Gives the address of a vector, with each lane's distance if the lanes are not consecutive."""
        if parts.slope in (0, 1) and parts.irregular is None:
            return Address(access.buffer, parts.base, parts.offset)
        narrow = parts.irregular is None and abs(parts.slope) * self.integers.lanes < 2**31
        spread = self.integers.spread(parts, "int32" if narrow else "int64")
        return Address(access.buffer, parts.base, parts.offset, spread)

    def _contiguous_counter(self, access: Access) -> str | None:
        """Finds an unrolled loop that walks along memory on another axis than the vector's."""
        vector_axis = self.space.vector.axis if self.space.vector else None
        trips = self.trips()
        for loop in self.space.unrolled:
            along = access.address.slope(loop.counter) == 1
            if along and trips[loop.counter] > 1 and loop.axis != vector_axis:
                return loop.counter
        return None

    def _load_strided(
        self, access: Access, address: Address, stride: int, active: int, inside: Value | None
    ) -> Value:
        """Loads the whole span that the active lanes lie in, and picks each lane's element from it.

        The last piece overlaps the one before, so that it needs no mask. If only the lanes `inside`
        may be read, each of those lets in just its own element.
        """
        b, lanes = self.b, self.integers.lanes
        offsets = [lane * stride for lane in range(active)]
        first, end = min(offsets), max(offsets) + 1
        starts = [*range(first, end - lanes, lanes), max(first, end - lanes)]
        places = [
            next((n, offset - start) for n, start in enumerate(starts) if offset < start + lanes)
            for offset in offsets
        ]
        pieces = []
        for number, start in enumerate(starts):
            mask: Value | None = lane_mask(lanes, end - start)
            if inside is not None and inside.type.lanes == 1:
                mask = b.splat(b.all_of([inside, mask]) or inside, lanes)
            elif inside is not None:
                owners = {at: lane for lane, (piece, at) in enumerate(places) if piece == number}
                picks = [owners.get(at, lanes) for at in range(lanes)]
                mask = b.shuffle([inside, Literal(inside.type, False)], picks)
            piece_address = address._replace(offset=address.offset + start)
            pieces.append(self._load(access, piece_address, lanes, mask))
        return picked(b, pieces, places)

    def _load_transposed(self, access: Access, point: Point, counter: str) -> Value:
        """Loads a row along `counter` for each lane, and gives this point's column of them.

        The other columns are kept for the points that follow.
        """
        lanes = self.integers.lanes
        column = point[counter] % lanes
        first = point | {counter: point[counter] - column}
        key = (access, tuple(first.values()))
        if key not in self._columns:
            count = min(lanes, self.trips()[counter] - first[counter])
            width = max(2, power_of_two_above(count))
            parts = self.integers.parts(access.address, first)
            starts = (parts.offset + lane * parts.slope for lane in range(self.active_lanes(first)))
            mask = lane_mask(width, count)
            rows = [
                self._load(access, Address(access.buffer, parts.base, at), width, mask)
                for at in starts
            ]
            self._columns[key] = columns_from_rows(self.b, rows, lanes)
        return self._columns[key][column]
