"""Emits a warp's part of a product on tensor cores, as `mma.sync` instructions on fragments."""

import itertools
import math

from codegen.cuda.fragments import COLUMN_REGISTERS, REGISTER, ROW_REGISTERS, Fragments
from codegen.cuda.memory import THREAD, Slots, ThreadMemory, Values
from codegen.cuda.operands import Handed
from codegen.ir import Literal
from codegen.lowering.evaluator import Point, points_of
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.nest import Nest

_WITHIN_RESULT = list(itertools.product((0, 1), repeat=2))  # a lane's two rows by two columns


def deferred_registers(plan: GpuPlan, nest: Nest) -> Values:
    """Gives zeros for the fragments that a nest's loops carry, if it defers its last products."""
    tile = plan.tiles[nest.name]
    if not (tile.matrix and plan.defers_products(nest)):
        return []
    count = 0
    for read in nest.formula.reads:
        used = read.variables()
        fragments = math.prod(d.trips for d in tile.instructions[1:] if d.axis in used)
        count += fragments * (ROW_REGISTERS if tile.matrix.row in used else COLUMN_REGISTERS)
    return [Literal(REGISTER, 0)] * count


class Products:
    """Adds the products of one tile to a thread's accumulators, in place."""

    def __init__(
        self, memory: ThreadMemory, accumulators: Slots, handed: Handed | None = None
    ) -> None:
        self._memory, self._accumulators = memory, accumulators
        self._fragments, self._digits = Fragments(memory, handed), memory.tile.instructions
        self._points = points_of({digit.counter: digit.trips for digit in self._digits})

    def add(self, deferred: Values) -> Values:
        """Adds the tile's products. A nest that defers its last ones gives their fragments instead.

        It adds those that the trip before `deferred`, while the first of its own fragments load.
        """
        points, later = self._points, self._last_points() if deferred else []
        if deferred:
            self._fragments.registers(points[: len(later)])
            Products(self._memory, self._accumulators).add_deferred(deferred)
        for point in points[: len(points) - len(later)]:
            self._multiply(point)
        return self._fragments.registers(later)

    def add_deferred(self, deferred: Values) -> None:
        """Adds the products whose fragments `add` gave."""
        self._fragments.restore(self._last_points(), deferred)
        for point in self._last_points():
            self._multiply(point)

    def _last_points(self) -> list[Point]:
        """Gives the instructions of the last step along the outermost digit, which reduces."""
        return self._points[-(len(self._points) // self._digits[0].trips) :]

    def _multiply(self, point: Point) -> None:
        result = [point[digit.counter] for digit in self._digits if not digit.reduces]
        slots = [(*result, *within) for within in _WITHIN_RESULT]
        sums = [self._accumulators[slot] for slot in slots]
        name, operands = f"mma_{self._fragments.dtype}", self._fragments.registers([point])
        updated = self._memory.b.intrinsic(name, *operands, *sums, results=[x.type for x in sums])
        self._accumulators.update(zip(slots, updated, strict=True))


def traded(memory: ThreadMemory, results: Slots, lanes: int) -> Slots:
    """Has each group of `lanes` lanes trade their results, as `Tile.as_stored` describes.

    That transposes a square of pairs, whose one side is the lanes and the other neighbouring
    instructions. Each round swaps one bit of the lane's number with that bit of the instruction's.
    """
    b, results = memory.b, dict(results)
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        is_upper = b.op("ne", b.op("and", memory.integers.counters[THREAD], bit), 0)
        for low in results:
            *outer, column, half, pair = low
            if not column & bit:
                high = (*outer, column | bit, half, pair)
                got = memory.from_lane(b.op("select", is_upper, results[low], results[high]), bit)
                results[low] = b.op("select", is_upper, got, results[low])
                results[high] = b.op("select", is_upper, results[high], got)
    return {
        (*outer, column // lanes, half, column % lanes * 2 + pair): value
        for (*outer, column, half, pair), value in results.items()
    }
