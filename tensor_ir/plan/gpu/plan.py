"""A plan for a GPU. Each launch is a kernel, and a local buffer lies in a block's shared memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir.byte_sizes import format_bytes
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import BasePlan, Loops, Nest, PlannedLoop
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.gpu import GpuTarget

_LEAST_DEFERRING_TRIPS = 4  # the first trip multiplies zeros, which fewer would not repay


class Geometry(NamedTuple):
    """The grid that one kernel is launched with, and the shared memory of each of its blocks."""

    blocks: int  # at most
    threads: int  # of each block: whole warps, enough for the widest nest
    shared_bytes: int
    offsets: Mapping[str, int]  # of the buffers in shared memory
    trips: tuple[int, ...]  # of each block loop in one call, so some may be run-time sizes


@dataclass(frozen=True, eq=False)
class GpuPlan(BasePlan):
    """A plan that also says which thread holds which elements, and how each kernel is launched."""

    target: GpuTarget
    tiles: Mapping[str, Tile]  # by nest
    geometries: Mapping[str, Geometry]  # by launch

    def launch_note(self, launch: Nest) -> str:
        blocks, threads, shared_bytes, *_ = self.geometries[launch.name]
        shared = f", {format_bytes(shared_bytes)} of shared memory" if shared_bytes else ""
        return (
            f"kernel: {blocks} {'block' if blocks == 1 else 'blocks'} of {threads} threads{shared}"
        )

    def accumulator_note(self, nest: Nest, written: str) -> str:
        return f"{self.tiles[nest.name].results} in each thread's registers"

    def defers_products(self, nest: Nest) -> bool:
        """Says whether a nest on tensor cores keeps each chunk's last fragments for the next trip.

        It loads them before the barrier and multiplies them after it, while the next ones arrive.
        """
        tile, walking = self.tiles[nest.name], nest.space.walking
        panels = [
            c for depth, c in nest.children if depth == len(walking) and self.is_prefetched(c)
        ]
        is_pipelined = {c.name for c in panels} >= {read.tensor for read in nest.formula.reads}
        if not (
            tile.matrix and is_pipelined and tile.instructions and tile.instructions[0].reduces
        ):
            return False
        trips = math.prod(loop.trips for loop in walking[self.pipeline_start(nest, len(walking)) :])
        return walking[-1].reduces and trips >= _LEAST_DEFERRING_TRIPS

    def pipeline_start(self, nest: Nest, depth: int) -> int:
        """Gives the first of the loops that run as one around the prefetched packs at `depth`.

        A convolution has few trips along its channels, so its packs fetch on into the next place of
        the window. Loops are joined if they sum, have fixed trips, and have nothing between them.
        """
        loops, start = nest.space.loops, depth - 1
        occupied = {child_depth for child_depth, _ in nest.children}
        while nest.reducer == "sum" and start > nest.space.tile_depth and start not in occupied:
            pair = loops[start - 1 : start + 1]
            if any(may_end_early(nest.space, loop) for loop in pair):
                break
            start -= 1
        return start

    def is_prefetched(self, nest: Nest) -> bool:
        """Says whether the nest is a pack that runs ahead of the loop that uses it."""
        return self.buffers[nest.write.tensor].copies > 1


def may_end_early(space: Loops, loop: PlannedLoop) -> bool:
    """Tells whether an edge or a run-time size can leave a loop fewer than all its trips."""
    shortest = 1 if loop.axis in space.ranged else loop.lengths[-1]
    return ceil_div(shortest, loop.step) < loop.trips


def exchange_buffer(nest: str) -> str:
    """Names the buffer in which the warps of a block meet to finish a reduction."""
    return f"{nest}.exchange"
