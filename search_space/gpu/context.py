"""What the GPU's rules know about one nest: which reads are contiguous, and which are reused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Read
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group, inlined_into
from tensor_ir.plan.gpu.matrices import matrix_dtype
from tensor_ir.plan.gpu.packs import source_order
from tensor_ir.plan.packs import copy_formula
from tensor_ir.targets.gpu import ACCESS_BYTES, GpuTarget
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_COALESCING_SLOPES = (1, -1, 2)
_SHORTEST_COALESCED_AXIS = 8  # a shorter one fills only a part of a sector, and counts for less


@dataclass(frozen=True, eq=False)
class NestContext:
    """Facts about one nest that follow from its structure. `sizes` is what it covers where it is placed."""

    graph: Graph
    group: Group
    inlined: frozenset[str]
    sizes: Mapping[str, int]
    target: GpuTarget

    @cached_property
    def spatial(self) -> list[str]:
        """The axes of its result whose elements may be computed side by side."""
        carriers = {dependence.carrier for dependence in self.group.stage.dependences}
        axes = (axis.name for axis in self.group.stage.axes)
        return [axis for axis in axes if self.sizes[axis] > 1 and axis not in carriers]

    @property
    def is_placed(self) -> bool:
        """Whether it runs inside a consumer's kernel, and covers only a part of its result."""
        return self.sizes != self.group.stage.extents

    @cached_property
    def reduced(self) -> list[str]:
        return [axis.name for axis in self.group.stage.reduced]

    @cached_property
    def sides(self) -> dict[int, list[str]]:
        """The two operands of a product, by read, each with the axes that only it has.

        Those are the rows and then the columns. A nest that is no such product has none.
        """
        reads = self.group.stage.reads
        operands = [n for n, read in enumerate(reads) if set(read.variables()) & set(self.reduced)]
        for first in operands:
            for second in operands:
                ours, theirs = reads[first].variables(), reads[second].variables()
                rows = [a for a in self.spatial if a in ours and a not in theirs]
                columns = [a for a in self.spatial if a in theirs and a not in ours]
                if (
                    rows
                    and columns
                    and self.spatial.index(rows[-1]) < self.spatial.index(columns[-1])
                ):
                    return {first: rows, second: columns}
        return {}

    @cached_property
    def matrix_dtype(self) -> str | None:
        """The dtype in which tensor cores could take its operands, if they can."""
        is_possible = self.sides and self.target.has_tensor_cores
        return matrix_dtype(self.graph, self.group.stage) if is_possible else None

    def contiguous(self, number: int) -> str:
        """Gives the axis along which the source of the stage's `number`-th read is most compact."""
        stage = self.group.stage
        reaching = inlined_into(self.graph, stage.name, self.inlined)
        try:
            formula = copy_formula(self.graph, stage.name, number, reaching)
        except ScheduleError:  # it takes an index from data, and so is compact along none
            return ""
        axes = [a for a in stage.reads[number].variables() if self.sizes[a] > 1]
        return source_order(self.graph, formula, axes)[-1] if axes else ""

    @cached_property
    def traffic(self) -> dict[str, float]:
        """For each axis, the bytes that coalesce if neighbouring threads lie along it."""
        moved = dict.fromkeys(self.spatial + self.reduced, 1.0)
        for access in (*self.group.reads, self.group.write):
            for axis in moved:
                if self.graph.slope(access, axis) in _COALESCING_SLOPES:
                    moved[axis] += (
                        self._bytes(access)
                        * min(1, self.sizes[axis] / _SHORTEST_COALESCED_AXIS) ** 2
                    )
        return moved

    def widest(self, axis: str) -> int:
        """Gives the most neighbouring elements along an axis that a thread can move at once."""
        accesses = (*self.group.reads, self.group.write)
        along = [access for access in accesses if self.graph.slope(access, axis) == 1]
        if not along:
            return 1
        dtype = self.graph.dtypes[max(along, key=self._bytes).tensor]
        return math.gcd(ACCESS_BYTES // DTYPE_BYTES[dtype], self.sizes[axis])

    def _bytes(self, access: Read) -> int:
        elements = math.prod(self.sizes[axis] for axis in access.variables())
        return elements * DTYPE_BYTES[self.graph.dtypes[access.tensor]]
