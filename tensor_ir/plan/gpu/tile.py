"""How a block's threads share a nest's tile: which elements each one holds, and where.

All loops inside the serial ones form the tile. Unrolled loops count the elements of one thread.
Warp and thread loops are digits of the thread's number, the last one changing fastest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensor_ir.errors import ScheduleError
from tensor_ir.index import Index
from tensor_ir.instructions.table import GPU_INSTRUCTIONS
from tensor_ir.plan.nest import Loops, PlannedLoop
from tensor_ir.schedule import LoopKind
from tensor_ir.targets.gpu import WARP_THREADS
from tilewright_runtime.caching import cached_property

# The shape of one tensor-core instruction. The length of its reduction depends on the dtype.
((MATRIX_ROWS, MATRIX_COLUMNS),) = {(mma.rows, mma.columns) for mma in GPU_INSTRUCTIONS.values()}
MATRIX_DEPTHS = {dtype: mma.depth for dtype, mma in GPU_INSTRUCTIONS.items()}
# A warp's lanes hold its result as a grid, in which each lane has two rows and two columns.
_LANE_ROWS, _LANE_COLUMNS = MATRIX_ROWS // 2, MATRIX_COLUMNS // 2
# A tile's last two held digits, and its last two spread ones, count within one instruction.
_WITHIN = 2


class Digit(NamedTuple):
    """A loop of a tile, seen as one digit of a thread's number or of an element's number in a thread."""

    counter: str
    axis: str
    step: int
    trips: int
    reduces: bool
    stride: int = 0  # of a thread digit: it is `thread // stride % radix`
    radix: int = 0  # threads whose digit is `trips` or more stay idle


class Matrix(NamedTuple):
    """The axes of a tensor-core instruction, and the digits of a thread's four accumulators."""

    row: str
    column: str
    inner: str
    depth: int
    half: Digit  # rows g and g + 8, where g is lane // 4
    pair: Digit  # columns 2t and 2t + 1, where t is lane % 4


@dataclass(frozen=True, eq=False)
class Tile:
    """The tile of one nest, as the threads of a block share it."""

    space: Loops
    held: tuple[Digit, ...]  # these count the elements of one thread
    spread: tuple[Digit, ...]  # these are digits of the thread's number
    threads: int  # that the nest needs, idle ones included
    matrix: Matrix | None

    @cached_property
    def offsets(self) -> dict[str, Index]:
        """The distance of an element from the nest's origin along each axis, in counters."""
        walked, digits = len(self.space.walking), self.spread + self.held
        return {
            axis: self.space.offset(axis, walked)
            + Index.total((digit.counter, digit.step) for digit in digits if digit.axis == axis)
            for axis in self.space.ranges
        }

    @cached_property
    def positions(self) -> dict[str, Index]:
        """The index of an element along each axis, in counters."""
        return {axis: self.space.ranges[axis].origin + at for axis, at in self.offsets.items()}

    @cached_property
    def trips(self) -> dict[str, int]:
        """The number of trips of every counter of the nest."""
        walked = {loop.counter: loop.trips for loop in self.space.walking}
        return walked | {digit.counter: digit.trips for digit in self.spread + self.held}

    @cached_property
    def results(self) -> int:
        """The number of elements of the result that a thread holds."""
        return math.prod(digit.trips for digit in self.held if not digit.reduces)

    @cached_property
    def reducing_bits(self) -> tuple[int, ...]:
        """The bits of a thread's number that tell apart the threads that share one result."""
        digits = (digit for digit in self.spread if digit.reduces)
        return tuple(sorted(d.stride << n for d in digits for n in range(d.radix.bit_length() - 1)))

    @property
    def reduces_across_warps(self) -> bool:
        return any(bit >= WARP_THREADS for bit in self.reducing_bits)

    @property
    def instructions(self) -> tuple[Digit, ...]:
        """The held digits that count tensor-core instructions, in a tile that has them."""
        return self.held[:-_WITHIN]

    @cached_property
    def corners(self) -> dict[str, Index]:
        """The index of the first element of a warp's tensor-core instruction, along each axis."""
        within = {d.counter: Index() for d in self.held[-_WITHIN:] + self.spread[-_WITHIN:]}
        return {axis: at.substitute(within) for axis, at in self.positions.items()}

    def held_offsets(self, axes: Iterable[str], point: Mapping[str, int]) -> tuple[int, ...]:
        """Gives how far along each of `axes` one of a thread's elements lies from its first."""
        return tuple(sum(d.step * point[d.counter] for d in self.held if d.axis == a) for a in axes)

    def as_row_operand(self, axes: Iterable[str]) -> Tile:
        """Gives the tile of the elements of the row operand that each thread supplies from registers.

        The operand has these `axes`. A lane holds two neighbours in each run of 8 along the reduced
        axis, just as it holds two in each 8 columns of a result.
        """
        matrix, used = self.matrix, set(axes)
        assert matrix
        runs = matrix.depth // MATRIX_COLUMNS
        run = Digit(f"{matrix.pair.counter}.run", matrix.inner, MATRIX_COLUMNS, runs, True)
        pair, lane = (d._replace(axis=matrix.inner) for d in (matrix.pair, self.spread[-1]))
        held = (
            *(digit for digit in self.instructions if digit.axis in used),
            run,
            matrix.half,
            pair,
        )
        return replace(self, held=held, spread=(*self.spread[:-1], lane), matrix=None)

    def as_stored(self, lanes: int) -> Tile:
        """Gives the tile after each group of `lanes` neighbouring lanes have traded their results.

        Each of them held two columns of several instructions' results, and then holds `2 * lanes`
        neighbouring columns of one.
        """
        matrix, (*outer, columns), lane = self.matrix, self.instructions, self.spread[-1]
        assert matrix and (columns.axis, columns.step) == (matrix.column, MATRIX_COLUMNS)
        columns = columns._replace(step=columns.step * lanes, trips=columns.trips // lanes)
        held = (*outer, columns, matrix.half, matrix.pair._replace(trips=2 * lanes))
        groups = _LANE_COLUMNS // lanes
        group = lane._replace(step=2 * lanes, trips=groups, stride=lanes, radix=groups)
        member = Digit(f"{lane.counter}.member", lane.axis, MATRIX_COLUMNS, lanes, False, 1, lanes)
        return replace(self, held=held, spread=(*self.spread[:-1], group, member), matrix=None)

    def reach(self, axis: str, depth: int) -> int:
        """Gives how many elements of `axis` the loops from `depth` on touch, with those past an edge."""
        moving = [*map(_digit, self.space.walking[depth:]), *self.spread, *self.held]
        last = sum(digit.step * (digit.trips - 1) for digit in moving if digit.axis == axis)
        return last + (self.matrix.depth if self.matrix and axis == self.matrix.inner else 1)


def share_tile(name: str, space: Loops, matrix_depth: int = 0) -> Tile:
    """Shares the tile of the nest `name` among a block's threads, as its loops say.

    `matrix_depth` is the length of a tensor-core instruction's reduction, or 0 if there is none.
    """
    loops = space.loops[len(space.walking) :]
    held, lanes, warps = (
        [_digit(loop) for loop in loops if loop.kind is kind and loop.trips > 1]
        for kind in (LoopKind.UNROLL, LoopKind.THREAD, LoopKind.WARP)
    )
    matrix = None
    if matrix_depth:
        row, column, inner = loops[-3:]
        half = Digit(f"{row.counter}.half", row.axis, _LANE_ROWS, 2, False)
        pair = Digit(f"{column.counter}.pair", column.axis, 1, 2, False)
        matrix = Matrix(row.axis, column.axis, inner.axis, matrix_depth, half, pair)
        held += [half, pair]
        lanes = [
            _digit(row)._replace(trips=_LANE_ROWS),
            _digit(column)._replace(step=2, trips=_LANE_COLUMNS),
        ]
    if warps:  # the threads of a warp are bit fields, and any that are left over stay idle
        used = math.prod(_up_to_power_of_two(digit.trips) for digit in lanes)
        if used > WARP_THREADS:
            raise ScheduleError(
                f"{name}: the thread loops inside warp loops need {used} threads; "
                f"a warp has {WARP_THREADS}"
            )
        if used < WARP_THREADS:
            lanes.insert(0, Digit(f"{name}:idle", "", 0, 1, False, radix=WARP_THREADS // used))
    spread, threads = _numbered(warps, lanes)
    return Tile(space, tuple(held), spread, threads, matrix)


def _numbered(warps: list[Digit], lanes: list[Digit]) -> tuple[tuple[Digit, ...], int]:
    """Gives the digits with their places in a thread's number, and how many threads that makes."""
    # Partners in a reduction are found by flipping bits, so there the digits are bit fields too.
    is_reducing = any(digit.reduces for digit in warps + lanes)
    spread: list[Digit] = []
    stride = 1
    for number, digit in reversed(list(enumerate(warps + lanes))):
        is_within_warp = bool(warps) and number >= len(warps)
        in_bits = digit.reduces or (is_reducing and number > 0) or is_within_warp
        radix = digit.radix or (_up_to_power_of_two(digit.trips) if in_bits else digit.trips)
        spread.insert(0, digit._replace(stride=stride, radix=radix))
        stride *= radix
    return tuple(spread), stride


def _up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _digit(loop: PlannedLoop) -> Digit:
    return Digit(loop.counter, loop.axis, loop.step, loop.trips, loop.reduces)
