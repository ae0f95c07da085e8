"""How many bytes a launch moves into each cache level.

For a cache, find the outermost loop whose iterations each fit in it. All that this loop touches is
then loaded once each time that it runs, and nothing is kept from one run to the next.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir.expression import Read
from tensor_ir.index import Index
from tensor_ir.plan.formula import Formula
from tensor_ir.plan.nest import Level, Nest, Plan, Storage
from tensor_ir.rounding import ceil_div, round_up
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_WAY_BYTES = 4096  # rows this far apart land in one set
_USABLE_SHARE = 0.8
_PREFETCH_RAMP_BYTES = 96  # what starting a new run costs, as if it were this much longer


class Footprint(NamedTuple):
    moved: float  # bytes, in whole lines, with a surcharge for short runs
    room: float  # bytes of cache that it blocks, which conflicts can make far more


def executions(nest: Nest) -> list[float]:
    """For each depth, how often one run of the nest gets there. Partial tiles count in part."""
    counts, spans = [1.0], nest.space.spans
    for depth, loop in enumerate(nest.space.loops):
        counts.append(counts[-1] * spans[depth][loop.axis] / spans[depth + 1][loop.axis])
    return counts


@dataclass(frozen=True, eq=False)
class Reach:
    """How the reads of one tensor in one nest move along each dimension, whatever its loops."""

    axes: tuple[str, ...]
    dimensions: tuple[
        tuple[Index, int, int], ...
    ]  # an index, its distinct offsets and their spread

    def covered(self, spans: Mapping[str, int]) -> tuple[list[int], int]:
        """The elements along each dimension, and how many separate pieces of a row there are."""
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
                    is_apart = stride > width + CACHE_LINE_BYTES
                    pieces *= count if is_apart else 1
                    width += 0 if is_apart else stride * (count - 1)
            covered.append(width)
        return covered, pieces


@functools.lru_cache(maxsize=4096)
def _reaches(
    formula: Formula, epilogue: Formula | None, name: str, write: Read
) -> dict[str, Reach]:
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
    """`spans` go with the reach's axes. Candidates have most tiles in common, so this is cached."""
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
    lines = round_up(run, CACHE_LINE_BYTES)
    blocked = max(lines, math.gcd(row_stride, _WAY_BYTES) if row_stride else 0)
    return Footprint(rows * (lines + _PREFETCH_RAMP_BYTES * (rows > 1)), rows * blocked)


@functools.lru_cache(maxsize=4096)
def _streamed_footprint(dtype: str, *spans: int) -> Footprint:
    """Of a narrow panel. Each of its runs goes on where it stopped, so they cost what one does."""
    size = round_up(math.prod(spans) * DTYPE_BYTES[dtype], CACHE_LINE_BYTES)
    return Footprint(size, size)


class Traffic:
    """The footprints of one nest, with its children, at each depth."""

    def __init__(self, plan: Plan, nest: Nest) -> None:
        self._plan, self._nest, self._runs = plan, nest, executions(nest)
        self._children = [(depth, Traffic(plan, child)) for depth, child in nest.children]
        self._reaches = _reaches(nest.formula, nest.epilogue, nest.name, nest.write)
        self._at: dict[int, dict[str, Footprint]] = {}
        self._own: dict[int, dict[str, Footprint]] = {}
        self._rooms: dict[int, float] = {}

    @cached_property
    def movers(self) -> dict[str, set[str]]:
        """The counters of outer nests that move each buffer's window."""
        ranges = self._nest.space.ranges
        movers = {
            name: {counter for axis in reach.axes for counter in ranges[axis].origin.variables()}
            for name, reach in self._reaches.items()
        }
        for _, child in self._children:
            movers = child.movers | movers
        return movers

    def at(self, depth: int) -> dict[str, Footprint]:
        """By buffer, what one pass through the loops from `depth` on touches."""
        if depth not in self._at:
            found = self._own_at(depth)
            for child_depth, child in self._children:
                if child_depth >= depth:
                    found = self._of_child(child, depth, child_depth) | found
            self._at[depth] = found
        return self._at[depth]

    def _own_at(self, depth: int) -> dict[str, Footprint]:
        """One loop changes the footprints only of the tensors that its axis indexes."""
        space, buffers = self._nest.space, self._plan.buffers
        outer = self._own.get(depth - 1)
        axis, spans = space.loops[depth - 1].axis if outer else "", space.spans[depth]
        self._own[depth] = found = dict(outer or ())
        for name, reach in self._reaches.items():
            if not outer or axis in reach.axes:
                buffer, sizes = buffers[name], map(spans.__getitem__, reach.axes)
                if buffer.streams > 1:
                    found[name] = _streamed_footprint(buffer.dtype, *sizes)
                else:
                    found[name] = _footprint(reach, buffer.levels, buffer.dtype, *sizes)
        return found

    def _of_child(self, child: "Traffic", depth: int, child_depth: int) -> dict[str, Footprint]:
        found = {}
        for name, (moved, room) in child.at(0).items():
            buffer = self._plan.buffers[name]
            if buffer.storage is not Storage.LOCAL:
                loops = self._nest.space.loops[depth:child_depth]
                growth = math.prod(
                    [loop.trips for loop in loops if loop.counter in child.movers[name]]
                )
                moved, room = moved * growth, min(room * growth, buffer.size_bytes)
            found[name] = Footprint(moved, room)
        return found

    def room(self, depth: int) -> float:
        if depth not in self._rooms:
            self._rooms[depth] = sum([entry.room for entry in self.at(depth).values()])
        return self._rooms[depth]

    def into(self, cache_bytes: float) -> float:
        """The bytes that one run loads into a cache which holds none of them at the start."""
        usable, last = (
            _USABLE_SHARE * cache_bytes,
            len(self._nest.space.loops) - len(self._nest.space.unrolled),
        )
        depth = next((d for d in range(last) if self.room(d + 1) <= usable), last)
        written = self._nest.write.tensor
        if depth > self._nest.space.tile_depth:  # the result stays in registers meanwhile
            outer = self._nest.space.tile_depth
            moved = self._runs[depth] * sum(
                [f.moved for name, f in self.at(depth).items() if name != written]
            )
            moved += 2 * self._runs[outer] * self.at(outer)[written].moved
        else:
            touched = self.at(depth)
            moved = self._runs[depth] * (
                sum([f.moved for f in touched.values()]) + touched[written].moved
            )
        for child_depth, child in self._children:
            if child_depth < depth or (child_depth == depth and self.room(depth) > usable):
                moved += self._runs[child_depth] * child._nest.fresh_share * child.into(cache_bytes)
        return moved
