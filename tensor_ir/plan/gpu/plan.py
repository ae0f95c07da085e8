"""A plan for a GPU. Each launch is a kernel, and a local buffer lies in a block's shared memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir.byte_sizes import format_bytes
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import BasePlan, Nest
from tensor_ir.targets.gpu import GpuTarget


class Geometry(NamedTuple):
    """The grid that one kernel is launched with, and the shared memory of each of its blocks."""

    blocks: int
    threads: int  # of each block: whole warps, enough for the widest nest
    shared_bytes: int
    offsets: Mapping[str, int]  # of the buffers in shared memory


@dataclass(frozen=True, eq=False)
class GpuPlan(BasePlan):
    """A plan that also says which thread holds which elements, and how each kernel is launched."""

    target: GpuTarget
    tiles: Mapping[str, Tile]  # by nest
    geometries: Mapping[str, Geometry]  # by launch

    def launch_note(self, launch: Nest) -> str:
        blocks, threads, shared_bytes, _ = self.geometries[launch.name]
        shared = f", {format_bytes(shared_bytes)} of shared memory" if shared_bytes else ""
        return (
            f"kernel: {blocks} {'block' if blocks == 1 else 'blocks'} of {threads} threads{shared}"
        )

    def accumulator_note(self, nest: Nest, written: str) -> str:
        return f"{self.tiles[nest.name].results} in each thread's registers"

    def is_prefetched(self, nest: Nest) -> bool:
        """Says whether the nest is a pack that runs ahead of the loop that uses it."""
        return self.buffers[nest.write.tensor].copies > 1


def exchange_buffer(nest: str) -> str:
    """Names the buffer in which the warps of a block meet to finish a reduction."""
    return f"{nest}.exchange"
