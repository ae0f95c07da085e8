"""Lets a parallel loop sum into one array: each trip has a partial result, and they are gathered after it.

The partial results belong to trips and not to threads, so a call gives the same bits every time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tensor_ir.errors import ScheduleError
from tensor_ir.loops.affine import Affine, constant
from tensor_ir.loops.legality import Pending
from tensor_ir.loops.planned import Assignment, Bounds, Buffer, Scan
from tensor_ir.loops.reductions import combined, identity
from tensor_ir.loops.statements import Body
from tensor_ir.loops.storage import Storage
from tensor_ir.loops.tree import Kind, Loop
from tensor_ir.loops.values import Element, Value, elements
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.cpu import CACHE_LINE_BYTES, Target
from tilewright_runtime.tensors import DTYPE_BYTES


def summed_arrays(body: Body, band: Sequence[Loop], pending: Pending) -> dict[str, str]:
    """Gives the arrays into which several trips of a parallel band reduce, with the kind of reduction."""
    found = {
        d.source.target.array: d.source.reduction.kind
        for loop in band
        if loop.kind is Kind.PARALLEL
        for d in pending.carried(loop.row_of)
        if d.is_reduction and d.source.reduction
    }
    if found and len(band) > 1:
        raise ScheduleError(
            "a parallel loop that holds a reduction may not hold another parallel loop"
        )
    for statement in (body.named[name] for name in band[0].row_of):
        reduction, written = statement.reduction, statement.target.array
        if reduction and found.get(written) == reduction.kind:
            others = [element.array for element in elements(reduction.term)]
        else:
            others = [element.array for element in statement.accesses]
        if clash := found.keys() & others:
            raise ScheduleError(
                f"a parallel loop reduces into {body.arrays[clash.pop()].label}, which {statement} uses too"
            )
    return found


@dataclass(frozen=True)
class Partials:
    """The partial results of one array, in the parallel loop at `depth` with this range of `trips`."""

    storage: Storage
    kind: str
    depth: int
    trips: tuple[int, int]
    target: Target

    @property
    def name(self) -> str:
        return f"partial {self.storage.array.name}"

    @property
    def buffer(self) -> Buffer:
        return Buffer(self._dtype, self._stride * (self.trips[1] - self.trips[0] + 1))

    def element(self, offset: Affine) -> Element:
        """Gives the present trip's copy of the element at an offset."""
        start = (Affine.of(self.depth) - self.trips[0]) * self._stride
        return Element(self.name, (start + offset,), self._dtype)

    def clearing(self) -> Scan:
        """Gives the loop with which each trip starts."""
        own = self.element(Affine.of(self.depth + 1))
        return self._over_elements(own, identity(self.kind, self._dtype))

    def gathering(self, bounds: Bounds) -> Scan:
        """Gives the loops that follow the parallel one, which has these bounds."""
        offset = Affine.of(self.depth + 1)
        total = Element(self.storage.array.name, (offset,), self._dtype)
        adding = self._over_elements(total, combined(self.kind, total, self.element(offset)))
        return Scan(self.depth, "part", bounds, (adding,), note="gathers the partial results")

    def _over_elements(self, target: Element, value: Value) -> Scan:
        bounds = Bounds(constant(0), constant(self.storage.stored.size - 1))
        widths = (self.target.lanes(self._dtype),)
        return Scan(self.depth + 1, "n", bounds, (Assignment(target, value),), widths=widths)

    @property
    def _dtype(self) -> str:
        return self.storage.array.dtype

    @property
    def _stride(self) -> int:
        """The elements from one trip's results to the next one's, which share no cache line."""
        per_line = CACHE_LINE_BYTES // DTYPE_BYTES[self._dtype]
        return ceil_div(self.storage.stored.size, per_line) * per_line
