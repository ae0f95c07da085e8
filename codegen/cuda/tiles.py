"""Emits what one thread does at the tile of a nest that does not reduce: it computes, or it copies."""

from codegen.builder import TRUE, index
from codegen.cuda.barriers import announce
from codegen.cuda.formulas import ThreadEvaluator
from codegen.cuda.memory import ThreadMemory, Values, runs
from codegen.ir import Address, Literal, Type, Value
from tensor_ir.dtypes import arithmetic_dtype
from tensor_ir.expression import Read
from tensor_ir.plan.gpu.access import asynchronous_width, common_width, is_plain_copy
from tensor_ir.plan.loops import crosses_threads
from tilewright_runtime.tensors import DTYPE_BYTES


class ThreadTile:
    """One thread's share of a nest's tile, at one place in the loops.

    A nest calls `compute`, or `fetch` and then `deliver` if it is a pack that runs ahead. `active` is
    false in the threads that the nest has no work for.
    """

    def __init__(self, memory: ThreadMemory, active: Value | None) -> None:
        self._memory, self._active, self._b = memory, active, memory.b
        self._plan, self._nest = memory.plan, memory.nest
        self._points = memory.points

    def compute(self) -> None:
        """Computes and stores the tile of a nest that does not reduce."""
        nest = self._nest
        reads = {read.tensor for read in nest.reads}
        own = [] if nest.is_pack else self._plan.graph.stage[nest.name].dependences
        if not any(crosses_threads(nest.space.loops, dependence) for dependence in own):
            reads.discard(nest.write.tensor)
        announce(self._b, reads, {nest.write.tensor})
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
        if isinstance(source, Read) and (width := self._whole_width()):
            firsts, access = (
                runs(self._points, memory.access(source).counter, width),
                memory.access(source),
            )
            places = [memory.address(access.buffer, access.address, point) for point in firsts]
            masks = [b.all_of([condition, memory.readable(source, point)]) for point in firsts]
            return [b.load(place, width, mask) for place, mask in zip(places, masks, strict=True)]

        def values() -> Values:
            if is_plain:
                return [memory.load(nest.formula.reads[0], point) for point in self._points]
            evaluator, axes = ThreadEvaluator(nest.formula, memory), nest.write.variables()
            results = ((evaluator.result(p), memory.inside(axes, p)) for p in self._points)
            return [x if inside is None else b.op("select", inside, x, 0) for x, inside in results]

        if is_plain:
            scalar = memory.references[nest.name].dtype
        else:
            scalar = arithmetic_dtype(self._plan.buffers[nest.name].dtype, self._plan.graph.dtype)
        return b.branch(condition, values, lambda: [Literal(Type(scalar), 0)] * len(self._points))

    def deliver(self, fetched: Values) -> None:
        """Does the second half of a pack, which writes to the panel what `fetch` gave."""
        b, memory = self._b, self._memory
        if fetched and (width := self._whole_width()):
            panel = memory.access(self._nest.write)
            for point, piece in zip(runs(self._points, panel.counter, width), fetched, strict=True):
                mask = b.all_of([self._active, memory.writable(point)])
                b.store(memory.address(panel.buffer, panel.address, point), piece, mask)
        elif fetched:
            held = {tuple(p.values()): x for p, x in zip(self._points, fetched, strict=True)}
            self._memory.store(self._points, lambda p: held[tuple(p.values())], self._active)

    def _whole_width(self) -> int:
        """Gives the elements in each piece that a plain copy moves without taking it apart, or else 0."""
        if not is_plain_copy(self._plan, self._nest):
            return 0
        source, panel = map(self._memory.access, (self._nest.formula.reads[0], self._nest.write))
        width = common_width(source, panel)
        return width if width > 1 else 0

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
