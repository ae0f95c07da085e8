"""Emits the operands of `mma.sync`, from shared memory or from the result of another product.

The instruction takes small matrices that are spread over the 32 lanes of a warp. A *fragment* is the
registers in which one lane holds its part of one.

With g = lane // 4 and t = lane % 4, a lane's registers hold these (row, column) of each operand:

    half precision   A: (g, 2t..) (g+8, 2t..) (g, 2t+8..) (g+8, 2t+8..)    B: (2t.., g) (2t+8.., g)
    int8             A: (g, 4t..) (g+8, 4t..) (g, 4t+16..) (g+8, 4t+16..)  B: (4t.., g) (4t+16.., g)
    TF32             A: (g, t) (g+8, t) (g, t+4) (g+8, t+4)                B: (t, g) (t+4, g)
    result           (g, 2t) (g, 2t+1) (g+8, 2t) (g+8, 2t+1)

So two results side by side are a half-precision A. One result is an A of TF32 if the terms t and t+4
are taken from the columns 2t and 2t+1, in B as well. The order of a sum's terms does not matter.
"""

from collections.abc import Iterable, Mapping

from codegen.cuda.memory import THREAD, ThreadMemory, Values
from codegen.cuda.operands import Handed
from codegen.ir import Address, Type, Value
from codegen.lowering.evaluator import Point
from tensor_ir.expression import Read
from tensor_ir.index import Index
from tensor_ir.plan.gpu.access import address_of
from tensor_ir.plan.gpu.matrices import is_loadable

REGISTER = Type("int32")
ROW_REGISTERS, COLUMN_REGISTERS = 4, 2  # in a fragment of A, and in one of B

_THREAD = Index.of(THREAD)
_G, _T = _THREAD % 32 // 4, _THREAD % 4
# ldmatrix takes the address of one row from each lane: 8 rows each of up to four 8x8 matrices.
_ROW, _ODD, _UPPER = _THREAD % 8, _THREAD % 16 // 8, _THREAD % 32 // 16

_Key = tuple[object, ...]  # an operand's read, and the counters that choose one of its fragments


class Fragments:
    """Makes the fragments of a tile's operands, each only once."""

    def __init__(self, memory: ThreadMemory, handed: Handed | None) -> None:
        assert memory.tile.matrix
        self._memory, self._matrix, self._handed = memory, memory.tile.matrix, handed
        reads = memory.nest.formula.reads
        self._rows, self._columns = sorted(
            reads, key=lambda r: self._matrix.row not in r.variables()
        )
        self.dtype = memory.plan.buffers[self._columns.tensor].dtype
        self._made: dict[_Key, Values] = {}

    def registers(self, points: Iterable[Point]) -> Values:
        """Gives the registers of all the fragments that the instructions at these points take."""
        needed = self._needed(points).items()
        return [
            register for key, (read, point) in needed for register in self._of(key, read, point)
        ]

    def restore(self, points: Iterable[Point], registers: Values) -> None:
        """Takes what `registers` gave for these points as their fragments."""
        for key, (read, _) in self._needed(points).items():
            count = ROW_REGISTERS if read == self._rows else COLUMN_REGISTERS
            self._made[key], registers = registers[:count], registers[count:]

    def _needed(self, points: Iterable[Point]) -> dict[_Key, tuple[Read, Point]]:
        return {self._key(r, p): (r, p) for p in points for r in (self._rows, self._columns)}

    def _key(self, read: Read, point: Point) -> _Key:
        used = read.variables()
        return read, *(point[d.counter] for d in self._memory.tile.instructions if d.axis in used)

    def _of(self, key: _Key, read: Read, point: Point) -> Values:
        if key not in self._made:
            is_reordered = self._handed and self.dtype == "float32"
            panel = self._memory.plan.buffers[read.tensor]
            if self._handed and read == self._rows:
                self._made[key] = self._converted(self._handed, point)
            elif is_loadable(self._matrix, read, panel) and not is_reordered:
                self._load_matrices(read, point)
            else:
                self._made[key] = self._load_singly(read, point)
        return self._made[key]

    def _address(self, read: Read, point: Point, shifts: Mapping[str, Index]) -> Address:
        """Gives the address that lies `shifts` from the corner of the instruction's matrix."""
        buffer, corners = self._memory.plan.buffers[read.tensor], self._memory.tile.corners
        positions = {axis: at + shifts.get(axis, 0) for axis, at in corners.items()}
        return self._memory.address(buffer, address_of(buffer, read, positions), point)

    def _to_tf32(self, value: Value) -> Value:
        return self._memory.b.intrinsic("to_tf32", value, results=[REGISTER])[0]

    def _converted(self, handed: Handed, point: Point) -> Values:
        """Rounds the elements of a fragment of A that are in registers already."""
        # They come in the order of the operand's last digits: runs of 8 terms, halves, and pairs.
        pairs = zip(handed.memory.points, handed.values, strict=True)
        own = [x for at, x in pairs if all(point.get(c, n) == n for c, n in at.items())]
        if self.dtype == "float32":
            return [self._to_tf32(value) for value in (*own[::2], *own[1::2])]
        name, b = f"to_{self.dtype}_pair", self._memory.b
        pieces = zip(own[::2], own[1::2], strict=True)
        return [b.intrinsic(name, low, high, results=[REGISTER])[0] for low, high in pieces]

    def _load_singly(self, read: Read, point: Point) -> Values:
        """Loads a fragment of float32 one element at a time, and rounds each to TF32."""
        matrix = self._matrix
        own, halves = (matrix.row, (0, 8)) if read == self._rows else (matrix.column, (0,))
        terms = (_T * 2, _T * 2 + 1) if self._handed else (_T, _T + 4)
        shifts = ({own: _G + half, matrix.inner: term} for term in terms for half in halves)
        return [
            self._to_tf32(self._memory.b.load(self._address(read, point, s), 1)) for s in shifts
        ]

    def _load_matrices(self, read: Read, point: Point) -> None:
        """Loads a fragment with `ldmatrix`, and keeps it. A piece of 16 bytes is half of its terms."""
        b, matrix, points = self._memory.b, self._matrix, [point]
        piece = matrix.depth // 2
        if read == self._rows:
            own, count = matrix.row, ROW_REGISTERS
            shifts = {own: _ODD * 8, matrix.inner: _UPPER * piece}
        else:  # two of these small fragments come in one instruction, where there are two
            own, count = matrix.column, COLUMN_REGISTERS
            shifts = {own: Index(), matrix.inner: _ODD * piece}
            digits = [
                d for d in self._memory.tile.instructions if d.axis == own and d.trips % 2 == 0
            ]
            if digits:
                digit = digits[-1]
                even = point[digit.counter] // 2 * 2
                points = [point | {digit.counter: even + n} for n in (0, 1)]
                shifts[own] = _UPPER * digit.step
        panel = self._memory.plan.buffers[read.tensor]
        is_transposed = read.indices[panel.levels[-1].dimension].variable == own
        shifts[matrix.inner if is_transposed else own] += _ROW
        registers = b.intrinsic(
            "load_matrices",
            self._address(read, points[0], shifts),
            constants=[is_transposed],
            results=[REGISTER] * count * len(points),
        )
        if self.dtype == "float32":
            registers = [self._to_tf32(b.bitcast(register, "float32")) for register in registers]
        for number, covered in enumerate(points):
            self._made[self._key(read, covered)] = registers[number * count :][:count]
