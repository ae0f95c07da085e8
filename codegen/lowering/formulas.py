"""Answers a formula's reads on a CPU: from memory, from the accumulators, or from an earlier point."""

from collections.abc import Callable, Mapping, Sequence

from codegen.ir import BufferRef, Value
from codegen.lowering.access import Access, TileMemory
from codegen.lowering.conversions import padded, widened
from codegen.lowering.evaluator import Evaluator, Point
from codegen.lowering.words import Place, emit_word
from tensor_ir.expression import WORD, IndexTest, Read
from tensor_ir.index import Index
from tensor_ir.plan.formula import Apply, Formula, Step, border_tests
from tensor_ir.plan.nest import Nest, Plan, Storage
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.tensors import DTYPE_BYTES


class Operands:
    """The operands of a nest are its reads and its write, restated in loop counters.

    `accesses` says where each lands, and `borders` has the tests that a padded read is inside its
    tensor. `forwarded` has the reads of a recurrence that can come from a register, each with how far
    back it lies along each axis.
    """

    def __init__(self, plan: Plan, nest: Nest, references: Mapping[str, BufferRef]) -> None:
        depth = len(nest.space.loops)
        self.dtype, self.extents = plan.graph.dtype, nest.extents
        self.positions = {axis: nest.space.position(axis, depth) for axis in nest.space.ranges}
        self.accesses: dict[Read, Access] = {}
        self.borders: dict[Read, list[IndexTest]] = {}
        # A recurrence takes an earlier element from a register if it lies in the same lane.
        vector = nest.space.vector.axis if nest.space.vector else ""
        own = [] if nest.is_pack else plan.graph.stage[nest.name].dependences
        self.recurrence = nest.name if own and plan.graph.dtypes[nest.name] == self.dtype else ""
        self.forwarded = {
            dependence.read: {axis: gap for axis, (gap, _) in dependence.distances.items() if gap}
            for dependence in own
            if dependence.is_uniform and dependence.distances.get(vector, (0, 0)) == (0, 0)
        }
        is_whole = bool(nest.space.vector and nest.space.vector.lengths == (nest.space.lanes,))
        is_region = not nest.is_pack and bool(plan.graph.stage[nest.name].region)
        may_overrun = is_whole and not (own or is_region)
        is_ordered = len(self.forwarded) < len(own)
        for read in (*nest.reads, nest.write):
            buffer = plan.buffers[read.tensor]
            address = buffer.address(tuple(self.in_counters(index) for index in read.indices))
            fits_slack = nest.space.lanes * DTYPE_BYTES[buffer.dtype] <= CACHE_LINE_BYTES
            has_slack = buffer.storage is not Storage.ARGUMENT and fits_slack
            is_far = buffer.storage is not Storage.LOCAL
            stream = is_far and nest.memory.stream and read == nest.write
            ahead = 0
            if is_far and not stream:
                ahead = nest.memory.prefetch_bytes // DTYPE_BYTES[buffer.dtype]
            self.accesses[read] = Access(
                references[read.tensor], buffer.dtype, address, has_slack, ahead, stream, is_ordered,
                is_padded=bool(read.border), has_spare_lanes=has_slack and may_overrun,
            )  # fmt: skip
            if read.border:
                self.borders[read] = border_tests(
                    read, plan.graph.sized_shapes[read.tensor], nest.lengths
                )

    def in_counters(self, index: Index) -> Index:
        return index.substitute(self.positions)


class TileEvaluator(Evaluator):
    """Evaluates a formula on a CPU's register tile, where the value at each point may be a vector."""

    def __init__(
        self,
        formula: Formula,
        operands: Operands,
        memory: TileMemory,
        accumulated: Callable[[Point], Value] | None = None,
    ) -> None:
        """`accumulated` answers the one read of an epilogue that has no buffer."""
        unrolled = {loop.counter: loop.axis for loop in memory.space.unrolled}
        super().__init__(
            formula,
            memory.integers,
            operands.positions,
            unrolled,
            operands.dtype,
            operands.recurrence,
        )
        self._operands, self._memory, self._accumulated = operands, memory, accumulated

    def set_inner_sum(self, point: Point, total: Value) -> None:
        assert self._formula.inner_sum is not None
        self._set(self._formula.inner_sum, point, total)

    def _step(self, step: Step, point: Point, earlier: Mapping[int, Value]) -> Value:
        if not (isinstance(step, Apply) and step.function == WORD):
            return super()._step(step, point, earlier)
        place = Place(
            lambda number: self.value(number, point),
            lambda reads, bits: self._run(reads, bits, point),
            lambda part, arguments: self._step(part, point, arguments),
        )
        return emit_word(self._b, self._formula, step.arguments, place)

    def _run(self, reads: Sequence[Read], bits: int | None, point: Point) -> Value | None:
        """Loads reads that are neighbours in memory as one vector, as `Place.run` describes."""
        operands, first = self._operands, reads[0]
        if not all(read in operands.accesses for read in reads):
            return None
        access, borders = operands.accesses[first], operands.borders.get(first, [])
        for number, read in enumerate(reads):
            is_next = operands.accesses[read] == access._replace(address=access.address + number)
            if not is_next or (operands.borders.get(read, []), read.fill) != (borders, first.fill):
                return None
        inside = self._inside(first, point)
        if (run := self._memory.load_run(access, point, len(reads), inside)) is None:
            return None
        if inside is None and run.type.bits == bits and access.dtype != "bool":
            return run
        return padded(self._b, widened(self._b, run, access.dtype, self._dtype), inside, first.fill)

    def _read(self, read: Read, point: Point) -> Value:
        """Takes the element from a register where it is in one, and otherwise loads it or its padding."""
        operands = self._operands
        if read not in operands.accesses:
            assert self._accumulated is not None
            return self._accumulated(point)
        if read in operands.forwarded and (source := self._source(point, operands.forwarded[read])):
            return self.result(source)
        return self._loaded(read, point)

    def _displaced_read(self, read: Read, point: Point, offset: Value) -> Value:
        return self._loaded(read, point, offset)

    def _loaded(self, read: Read, point: Point, offset: Value | None = None) -> Value:
        """Loads an element from memory, or gives the read's fill outside its tensor."""
        inside = self._inside(read, point)
        loaded = self._memory.load(self._operands.accesses[read], point, inside, offset)
        return padded(self._b, loaded, inside, read.fill)

    def _inside(self, read: Read, point: Point) -> Value | None:
        """Gives whether a read lies inside its tensor, or None if it surely does."""
        tests = [t for t in self._operands.borders.get(read, ()) if self._may_fail(t, point)]
        return self._b.all_of([self.test(test, point) for test in tests])

    def _may_fail(self, test: IndexTest, point: Point) -> bool:
        """Tells whether a border test can fail at this point of any tile.

        A whole tile lies inside its stage, so only its outermost points can reach into the padding.
        """
        places, extents = {}, dict(self._operands.extents)
        for axis, size in self._memory.sizes.items():
            first, count = self._memory.elements_along(axis, point)
            places[axis] = Index.of(axis) + first
            # A masked vector may end before the size that the tile was emitted for.
            extents[axis] += (
                count - size + (self._memory.integers.lanes if self._memory.tail else 0)
            )
        highest = test.index.substitute(places).bounds(extents)[1]
        return highest > 0 if test.comparison == "le" else highest >= 0

    def _source(self, point: Point, distances: Mapping[str, int]) -> Point | None:
        """Gives the point of this tile that lies `distances` before `point`, if there is one."""
        counters = {loop.axis: loop.counter for loop in self._memory.space.unrolled}
        if not distances.keys() <= counters.keys():
            return None
        source = point | {
            counters[axis]: point[counters[axis]] - gap for axis, gap in distances.items()
        }
        return source if all(0 <= source[c] < n for c, n in self._memory.trips().items()) else None
