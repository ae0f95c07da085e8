"""Emits a warp's part of a product on tensor cores: loads from shared memory, and then `mma.sync`.

The instruction takes small matrices that are spread over the 32 lanes of a warp. A *fragment* is the
registers in which one lane holds its part of one.

With g = lane // 4 and t = lane % 4, a lane's registers hold these (row, column) of each operand:

    half precision   A: (g, 2t..) (g+8, 2t..) (g, 2t+8..) (g+8, 2t+8..)    B: (2t.., g) (2t+8.., g)
    TF32             A: (g, t) (g+8, t) (g, t+4) (g+8, t+4)                B: (t, g) (t+4, g)
    result           (g, 2t) (g, 2t+1) (g+8, 2t) (g+8, 2t+1)
"""

from collections.abc import Mapping, Sequence

from codegen.cuda.memory import THREAD, ThreadMemory
from codegen.ir import Address, Type, Value
from codegen.lowering.evaluator import Point, points_of
from tensor_ir.expression import Read
from tensor_ir.index import Index
from tensor_ir.plan.gpu.access import address_of
from tensor_ir.plan.gpu.tile import Matrix

_REGISTER, _FLOAT = Type("int32"), Type("float32")
# A tile's last two held digits, and its last two spread ones, count within one instruction.
_WITHIN = 2
_THREAD = Index.of(THREAD)
_G, _T = _THREAD % 32 // 4, _THREAD % 4
# ldmatrix takes the address of one row from each lane: 8 rows each of up to four 8x8 matrices.
_ROW, _ODD, _UPPER = _THREAD % 8, _THREAD % 16 // 8, _THREAD % 32 // 16


def multiply(
    memory: ThreadMemory, matrix: Matrix, accumulators: dict[tuple[int, ...], Value]
) -> None:
    """Adds one tile's products to the accumulators, in place.

    Their keys are the counters of the held digits that do not reduce, in order.
    """
    tile = memory.plan.tiles[memory.nest.name]
    first, second = sorted(memory.nest.formula.reads, key=lambda r: matrix.row not in r.variables())
    fragments, dtype = _Fragments(memory, matrix), memory.plan.buffers[first.tensor].dtype
    outer = tile.held[:-_WITHIN]
    spatial = [digit.counter for digit in outer if not digit.reduces]
    for point in points_of({digit.counter: digit.trips for digit in outer}):
        operands = [*fragments.of(first, point), *fragments.of(second, point)]
        slots = [(*(point[c] for c in spatial), half, pair) for half in (0, 1) for pair in (0, 1)]
        sums = [accumulators[slot] for slot in slots]
        updated = memory.b.intrinsic(f"mma_{dtype}", *operands, *sums, results=[_FLOAT] * 4)
        accumulators.update(zip(slots, updated, strict=True))


class _Fragments:
    """Loads the fragments of a tile's operands, each only once."""

    def __init__(self, memory: ThreadMemory, matrix: Matrix) -> None:
        self._memory, self._matrix = memory, matrix
        self._tile = memory.plan.tiles[memory.nest.name]
        self._loaded: dict[tuple[object, ...], Sequence[Value]] = {}
        self._outer = self._tile.held[:-_WITHIN]  # the digits that count instructions
        within = (matrix.half, matrix.pair, *self._tile.spread[-_WITHIN:])
        corner = {digit.counter: Index() for digit in within}
        self._corners = {axis: at.substitute(corner) for axis, at in self._tile.positions.items()}

    def of(self, read: Read, point: Point) -> Sequence[Value]:
        """Gives the registers of an operand for the instruction at a point."""
        key = self._key(read, point)
        if key not in self._loaded:
            if self._memory.plan.buffers[read.tensor].dtype == "float32":
                self._loaded[key] = self._load_tf32(read, point)
            else:
                self._load_halves(read, point)
        return self._loaded[key]

    def _key(self, read: Read, point: Point) -> tuple[object, ...]:
        used = read.variables()
        return read, *(point[digit.counter] for digit in self._outer if digit.axis in used)

    def _address(self, read: Read, point: Point, shifts: Mapping[str, Index]) -> Address:
        """Gives the address that lies `shifts` from the corner of the instruction's matrix."""
        buffer = self._memory.plan.buffers[read.tensor]
        positions = {axis: at + shifts.get(axis, 0) for axis, at in self._corners.items()}
        return self._memory.address(buffer, address_of(buffer, read, positions), point)

    def _load_tf32(self, read: Read, point: Point) -> list[Value]:
        """Loads a fragment of float32 one element at a time, and rounds each to TF32."""
        b, matrix = self._memory.b, self._matrix
        is_first = matrix.row in read.variables()
        own, halves = (matrix.row, (0, 8)) if is_first else (matrix.column, (0,))
        shifts = ({own: _G + half, matrix.inner: _T + far} for far in (0, 4) for half in halves)
        loads = (b.load(self._address(read, point, shift), 1) for shift in shifts)
        return [b.intrinsic("to_tf32", value, results=[_REGISTER])[0] for value in loads]

    def _load_halves(self, read: Read, point: Point) -> None:
        """Loads a fragment of 16-bit floats with `ldmatrix`, and keeps it for `of`."""
        matrix, used = self._matrix, read.variables()
        own = matrix.row if matrix.row in used else matrix.column
        points = [point]
        if own == matrix.row:
            shifts = {own: _ODD * 8, matrix.inner: _UPPER * 8}
        else:  # two of these small fragments come in one instruction, where there are two
            shifts = {own: Index(), matrix.inner: _ODD * 8}
            digits = [d for d in self._outer if d.axis == own and d.trips % 2 == 0]
            if digits:
                digit = digits[-1]
                even = point[digit.counter] // 2 * 2
                points = [point | {digit.counter: even + n} for n in (0, 1)]
                shifts[own] = _UPPER * digit.step
        panel = self._memory.plan.buffers[read.tensor]
        is_transposed = read.indices[panel.levels[-1].dimension].variable == own
        shifts[matrix.inner if is_transposed else own] += _ROW
        count = 4 if own == matrix.row else 2
        registers = self._memory.b.intrinsic(
            "load_matrices",
            self._address(read, points[0], shifts),
            constants=[is_transposed],
            results=[_REGISTER] * count * len(points),
        )
        for number, covered in enumerate(points):
            self._loaded[self._key(read, covered)] = registers[number * count :][:count]
