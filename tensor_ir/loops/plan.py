"""The plan of a loop nest: its steps, and where its buffers lie in the scratch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensor_ir import limits
from tensor_ir.loops.planned import Buffer, Scan, Step
from tensor_ir.loops.program import LoopNest
from tensor_ir.plan.nest import Memory
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import CACHE_LINE_BYTES, Target
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

# The threads of a parallel loop find the coordinates of the loops around it here.
OUTER_COORDINATES = "outer coordinates#"


@dataclass(frozen=True, eq=False)
class LoopPlan:
    """A legal schedule of a loop nest, worked out in full."""

    nest: LoopNest
    schedule: Schedule
    target: Target
    steps: tuple[Step, ...]
    local_buffers: Mapping[str, Buffer]

    @property
    def is_exact(self) -> bool:
        return bool(self.schedule.loops and self.schedule.loops.is_exact)

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """All that lies in the scratch."""
        return {OUTER_COORDINATES: Buffer("int64", limits.SCHEDULED_DEPTH), **self.local_buffers}

    @cached_property
    def memory(self) -> Memory:
        offsets, ends = {}, {False: 0, True: 0}
        for name, buffer in self.buffers.items():
            offsets[name] = ends[buffer.is_private]
            lines = ceil_div(buffer.size * DTYPE_BYTES[buffer.dtype], CACHE_LINE_BYTES)
            ends[buffer.is_private] += lines * CACHE_LINE_BYTES
        return Memory(offsets, packed_bytes=0, shared_bytes=ends[False], local_bytes=ends[True])

    @property
    def scratch_bytes(self) -> int:
        return self.memory.shared_bytes + self.schedule.threads * self.memory.local_bytes


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Gives every step, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Scan):
            yield from all_steps(step.body)
