"""Estimates how many bytes a launch moves into each cache level.

For a cache, find the outermost loop whose iterations each fit in it. All that this loop touches is
then loaded once each time that it runs, and nothing is kept from one run to the next. A depth is a
number of loops, counted from the outermost.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir.expression import Read
from tensor_ir.index import Index
from tensor_ir.plan.formula import Formula
from tensor_ir.plan.nest import SHARED_PARTS, Level, Nest, Plan, Storage
from tensor_ir.rounding import ceil_div, round_up
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.caching import Memo, cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_WAY_BYTES = 4096  # rows this far apart land in one set
_USABLE_SHARE = 0.8  # of a cache
_PREFETCH_RAMP_BYTES = 96  # what starting a new run costs, as if it were this much longer


class Footprint(NamedTuple):
    """A footprint is the part of one buffer that some loops touch, measured in two ways."""

    moved_bytes: float  # to load it, in whole lines, with a surcharge for short runs
    occupied_bytes: float  # of a cache, which conflicts between its rows can make far more


def executions(nest: Nest) -> list[float]:
    """Counts, for each depth, how often one run of the nest gets there. Partial tiles count in part."""
    counts, spans = [1.0], nest.space.spans
    for depth, loop in enumerate(nest.space.loops):
        counts.append(counts[-1] * spans[depth][loop.axis] / spans[depth + 1][loop.axis])
    return counts


@dataclass(frozen=True, eq=False)
class Reach:
    """A reach says how a nest's accesses to one tensor move along each dimension, whatever its loops."""

    axes: tuple[str, ...]
    # Each has the first access's index, how many offsets the accesses use, and how far those spread.
    dimensions: tuple[tuple[Index, int, int], ...]

    def covered(self, spans: Mapping[str, int]) -> tuple[list[int], int]:
        """Gives the elements that are touched along each dimension while the axes cover `spans`.

        It also gives the number of separate pieces of a row. The last dimension's count is of one
        piece.
        """
        covered, pieces = [], 1
        for dimension, (index, offsets, spread) in enumerate(self.dimensions, 1):
            if not spread and (axis := index.variable):
                covered.append(spans[axis])
                continue
            low, high = index.bounds(spans)
            width = high - low + 1 + spread
            if dimension < len(self.dimensions):  # a stride skips whole rows
                width = min(width, offsets * math.prod([spans[a] for a in index.variables()]))
            elif index.is_affine:  # but within a row, only whole lines
                width = 1 + spread
                for stride, count in sorted((abs(c), spans[str(axis)]) for axis, c in index.terms):
                    if stride > width + CACHE_LINE_BYTES:
                        pieces *= count
                    else:
                        width += stride * (count - 1)
            covered.append(width)
        return covered, pieces


@functools.lru_cache(maxsize=4096)
def _reaches(
    formula: Formula, epilogue: Formula | None, name: str, write: Read
) -> dict[str, Reach]:
    """Gives the reach of each tensor that the nest `name` reads or writes."""
    late = [read for read in epilogue.reads if read.tensor != name] if epilogue else []
    by_tensor: dict[str, list[Read]] = {}
    for read in (*formula.reads, *late, write):
        by_tensor.setdefault(read.tensor, []).append(read)
    reaches = {}
    for tensor, reads in by_tensor.items():
        offsets = [{read.indices[d].offset for read in reads} for d in range(len(reads[0].indices))]
        pairs = zip(reads[0].indices, offsets, strict=True)
        dimensions = tuple((index, len(at), max(at) - min(at)) for index, at in pairs)
        reaches[tensor] = Reach(tuple(reads[0].variables()), dimensions)
    return reaches


@functools.lru_cache(maxsize=16384)
def _footprint(reach: Reach, levels: tuple[Level, ...], dtype: str, *spans: int) -> Footprint:
    """Gives the footprint in a buffer with these `levels` while the reach's axes cover `spans`.

    It is taken as some rows of one contiguous run each. Candidates have most tiles in common, so
    this is cached.
    """
    covered, pieces = reach.covered(dict(zip(reach.axes, spans, strict=True)))
    item_bytes = DTYPE_BYTES[dtype]
    run, rows, stride, row_stride, contiguous = item_bytes, pieces, item_bytes, 0, True
    for dimension, step, tiles in reversed(levels):
        count = min(tiles, ceil_div(covered[dimension], step))
        if contiguous:
            run, contiguous = run * count, count == tiles
        elif count > 1:
            rows, row_stride = rows * count, row_stride or stride
        stride *= tiles
    row_bytes = round_up(run, CACHE_LINE_BYTES)
    ramp_bytes = _PREFETCH_RAMP_BYTES if rows > 1 else 0
    # Rows whose distance has a large power of two in it can use only some of a cache's sets.
    conflict_bytes = math.gcd(row_stride, _WAY_BYTES) if row_stride else 0
    return Footprint(rows * (row_bytes + ramp_bytes), rows * max(row_bytes, conflict_bytes))


@functools.lru_cache(maxsize=4096)
def _streamed_footprint(dtype: str, *spans: int) -> Footprint:
    """Gives the footprint in a narrow panel.

    Each of its runs goes on where it stopped, so together they cost what one long run does.
    """
    size = round_up(math.prod(spans) * DTYPE_BYTES[dtype], CACHE_LINE_BYTES)
    return Footprint(size, size)


_own_footprints = Memo[dict[int, dict[str, Footprint]]](SHARED_PARTS)  # of a nest, by depth


class Traffic:
    """Works out the footprints of one nest and its children at each depth, and from them its traffic."""

    def __init__(self, plan: Plan, nest: Nest) -> None:
        self._plan, self._nest, self._runs = plan, nest, executions(nest)
        self._children = [(depth, Traffic(plan, child)) for depth, child in nest.children]
        self._reaches = _reaches(nest.formula, nest.epilogue, nest.name, nest.write)
        self._at: dict[int, dict[str, Footprint]] = {}
        self._own = _own_footprints.get(nest.own_parts(plan.buffers), dict)
        self._occupied: dict[int, float] = {}

    @cached_property
    def moving_counters(self) -> dict[str, set[str]]:
        """Gives, for each buffer, the counters of outer nests that move the part of it that is
        touched.
        """
        ranges = self._nest.space.ranges
        moving_counters = {
            name: {counter for axis in reach.axes for counter in ranges[axis].origin.variables()}
            for name, reach in self._reaches.items()
        }
        for _, child in self._children:
            moving_counters = child.moving_counters | moving_counters
        return moving_counters

    def at(self, depth: int) -> dict[str, Footprint]:
        """Gives, for each buffer, what one pass through the loops from `depth` on touches."""
        if depth not in self._at:
            found = self._own_at(depth)
            for child_depth, child in self._children:
                if child_depth >= depth:
                    found = self._of_child(child, depth, child_depth) | found
            self._at[depth] = found
        return self._at[depth]

    def _own_at(self, depth: int) -> dict[str, Footprint]:
        """Gives the footprints at `depth` without the children.

        One loop changes the footprints only of the tensors that its axis indexes, so the others are
        taken from the depth above if that is known.
        """
        if depth in self._own:
            return self._own[depth]
        space, buffers = self._nest.space, self._plan.buffers
        outer = self._own.get(depth - 1)
        axis = space.loops[depth - 1].axis if outer else ""
        spans = space.spans[depth]
        found = dict(outer or ())
        for name, reach in self._reaches.items():
            if not outer or axis in reach.axes:
                buffer, sizes = buffers[name], map(spans.__getitem__, reach.axes)
                if buffer.streams > 1:
                    found[name] = _streamed_footprint(buffer.dtype, *sizes)
                else:
                    found[name] = _footprint(reach, buffer.levels, buffer.dtype, *sizes)
        self._own[depth] = found
        return found

    def _of_child(self, child: "Traffic", depth: int, child_depth: int) -> dict[str, Footprint]:
        """Gives what a child touches over all trips of the loops from `depth` down to its own."""
        found = {}
        for name, (moved, occupied) in child.at(0).items():
            buffer = self._plan.buffers[name]
            if buffer.storage is not Storage.LOCAL:  # a local buffer is reused by each trip
                loops = self._nest.space.loops[depth:child_depth]
                growth = math.prod(
                    [loop.trips for loop in loops if loop.counter in child.moving_counters[name]]
                )
                moved, occupied = moved * growth, min(occupied * growth, buffer.size_bytes)
            found[name] = Footprint(moved, occupied)
        return found

    def occupied_bytes(self, depth: int) -> float:
        """Gives how much of a cache one pass through the loops from `depth` on occupies."""
        if depth not in self._occupied:
            self._occupied[depth] = sum([entry.occupied_bytes for entry in self.at(depth).values()])
        return self._occupied[depth]

    def into(self, cache_bytes: float) -> float:
        """Gives the bytes that one run moves into a cache which holds none of them at the start.

        The result counts twice, since its lines are loaded and then written back.
        """
        space, usable = self._nest.space, _USABLE_SHARE * cache_bytes
        last = len(space.loops) - len(space.unrolled)
        depth = next((d for d in range(last) if self.occupied_bytes(d + 1) <= usable), last)
        written, touched = self._nest.write.tensor, self.at(depth)
        if depth > space.tile_depth:  # the result stays in registers meanwhile
            read_bytes = sum([f.moved_bytes for name, f in touched.items() if name != written])
            written_bytes = self.at(space.tile_depth)[written].moved_bytes
            moved = self._runs[depth] * read_bytes
            moved += 2 * self._runs[space.tile_depth] * written_bytes
        else:
            loaded_bytes = sum([f.moved_bytes for f in touched.values()])
            moved = self._runs[depth] * (loaded_bytes + touched[written].moved_bytes)
        for child_depth, child in self._children:
            if child_depth < depth or (
                child_depth == depth and self.occupied_bytes(depth) > usable
            ):
                moved += self._runs[child_depth] * child._nest.fresh_share * child.into(cache_bytes)
        return moved
