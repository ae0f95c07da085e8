"""A plan for a GPU. Each launch is a kernel, and a local buffer lies in a block's shared memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import BasePlan, Nest
from tensor_ir.targets.gpu import GpuTarget


class Geometry(NamedTuple):
    blocks: int
    threads: int  # of each block: whole warps, enough for the widest nest
    shared_bytes: int
    offsets: Mapping[str, int]  # of the buffers in shared memory


@dataclass(frozen=True, eq=False)
class GpuPlan(BasePlan):
    target: GpuTarget
    tiles: Mapping[str, Tile]  # by nest
    geometries: Mapping[str, Geometry]  # by launch

    def is_prefetched(self, nest: Nest) -> bool:
        """Whether it is a pack that runs ahead of the loop that uses it."""
        return self.buffers[nest.write.tensor].copies > 1


def exchange_buffer(nest: str) -> str:
    """Where the warps of a block meet to finish a reduction."""
    return f"{nest}.exchange"
