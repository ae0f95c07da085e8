"""Follows a schedule's tree downwards without planning it, for the search and the cost model.

Sizes here are rough: a tile is taken to be a box, and a triangle to be its share of one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tensor_ir.loops import scanning
from tensor_ir.loops.legality import Pending
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.statements import Statement
from tensor_ir.loops.tree import Kind, Loop, Row

_SAMPLES = 16  # paths through a domain that is no box, to count its instances
_STRIDES = (
    0.618,
    0.414,
    0.732,
    0.236,
    0.646,
    0.317,
    0.606,
    0.123,
)  # they spread the samples evenly


@functools.lru_cache(maxsize=1024)
def instance_count(statement: Statement) -> float:
    """Estimates how often a statement runs, by Knuth's sampling of paths through a tree."""
    if all(len(constraint.counters) <= 1 for constraint in statement.domain):
        return math.prod(statement.extents)
    shadows = scanning.shadows(statement.points)
    bounds = [
        scanning.bounds_in(inner, outer) for outer, inner in zip(shadows, shadows[1:], strict=False)
    ]
    total = 0
    for sample in range(_SAMPLES):
        point, count = list[int](), 1
        for depth, own in enumerate(bounds):
            first, last = own.first.at(point), own.last.at(point)
            count *= max(last - first + 1, 0)
            fraction = (sample + 0.5) * (_STRIDES[depth] if depth else 1 / _SAMPLES) % 1
            point.append(first + int(fraction * (last - first + 1)))
        total += count
    return max(total / _SAMPLES, 1)


@dataclass(frozen=True, slots=True)
class Tile:
    """A tile is the instances of one statement that one pass through a site runs."""

    sides: tuple[int, ...]  # the values of each counter, for one value of the others
    free: tuple[int, ...]  # the counters that no loop has fixed yet
    tiled: frozenset[int] = frozenset()  # the counters that a loop over tiles has cut
    skews: tuple[
        tuple[int, Row], ...
    ] = ()  # the counters whose range slides with others, by that row

    def counter_of(self, row: Row) -> int | None:
        """Gives the counter that a loop with this row walks, or None if it walks none."""
        moving = [counter for counter in self.free if row.coefficients[counter]]
        fresh = [counter for counter in moving if counter not in self.tiled] or moving
        return max(fresh, key=lambda counter: (self.sides[counter], counter), default=None)

    def inside(self, row: Row, loop: Loop) -> Tile:
        if (counter := self.counter_of(row)) is None:
            return self
        together = loop.step * (loop.unroll if loop.is_jammed else 1)
        sides = tuple(min(n, together) if c == counter else n for c, n in enumerate(self.sides))
        if loop.step == 1:
            free = tuple(c for c in self.free if c != counter)
            return Tile(sides, free, self.tiled, tuple(s for s in self.skews if s[0] != counter))
        is_skewed = sum(map(bool, row.coefficients)) > 1
        return Tile(
            sides, self.free, self.tiled | {counter}, self.skews + ((counter, row),) * is_skewed
        )

    @property
    def size(self) -> int:
        return math.prod(self.sides)

    @property
    def spans(self) -> list[int]:
        """The values of each counter in the whole tile."""
        spans = list(self.sides)
        for counter, row in self.skews:
            slide = sum(
                abs(row.coefficients[c]) * (self.sides[c] - 1) for c in self.free if c != counter
            )
            spans[counter] = self.sides[counter] + slide
        return spans


@dataclass(frozen=True, slots=True)
class Site:
    """A site is a place in a schedule's tree, with the statements that pass through it."""

    pending: Pending
    tiles: Mapping[str, Tile]
    loops: tuple[Loop, ...] = ()  # those around it, outermost first

    @staticmethod
    def top(nest: LoopNest, is_exact: bool) -> Site:
        tiles = {
            s.name: Tile(tuple(s.extents), tuple(range(s.depth))) for s in nest.body.statements
        }
        return Site(Pending(nest.dependences(is_exact)), tiles)

    def among(self, names: Collection[str]) -> Site:
        if len(names) == len(self.tiles):
            return self
        tiles = {name: tile for name, tile in self.tiles.items() if name in names}
        return Site(self.pending.among(tiles), tiles, self.loops)

    def inside(self, loop: Loop) -> Site:
        """Gives the site within a loop, or raises ScheduleError if the loop breaks a dependence."""
        own = self.among(loop.row_of)
        tiles = {name: own.tiles[name].inside(row, loop) for name, row in loop.rows}
        return replace(own, pending=own.pending.inside(loop), tiles=tiles, loops=(*own.loops, loop))

    @property
    def jammed(self) -> list[Loop]:
        return [loop for loop in self.loops if loop.is_jammed]

    @property
    def is_threaded(self) -> bool:
        return any(loop.kind in (Kind.PARALLEL, Kind.WAVEFRONT) for loop in self.loops)
