"""Follows a schedule's tree downwards without planning it, for the search and the cost model.

Sizes here are rough: a tile is taken to be a box, and a triangle to be its share of one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tensor_ir.loops import scanning
from tensor_ir.loops.affine import Affine
from tensor_ir.loops.legality import Pending
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.statements import Body, Statement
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
    bounds = [scanning.bounds_in(inner, outer) for outer, inner in itertools.pairwise(shadows)]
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
    # The counters whose range slides with others, each by its row.
    skews: tuple[tuple[int, Row], ...] = ()
    # For two counters that bound each other: once the first is fixed, the second has so many values.
    couplings: tuple[tuple[int, int, int], ...] = ()

    def counter_of(self, row: Row) -> int | None:
        """Gives the counter that a loop with this row walks, or None if it walks none."""
        moving = [counter for counter in self.free if row.coefficients[counter]]
        fresh = [counter for counter in moving if counter not in self.tiled] or moving
        return max(fresh, key=lambda counter: (self.sides[counter], counter), default=None)

    def inside(self, row: Row, loop: Loop) -> Tile:
        if (counter := self.counter_of(row)) is None:
            return self
        together = loop.step * (loop.unroll if loop.is_jammed else 1)
        sides = [min(n, together) if c == counter else n for c, n in enumerate(self.sides)]
        skew = ((counter, row),) * (sum(map(bool, row.coefficients)) > 1)
        if loop.step > 1:
            return Tile(
                tuple(sides), self.free, self.tiled | {counter}, self.skews + skew, self.couplings
            )
        for first, second, side in self.couplings:
            sides[second] = min(sides[second], side) if first == counter else sides[second]
        free, others = (
            tuple(c for c in self.free if c != counter),
            tuple(s for s in self.skews if s[0] != counter),
        )
        return Tile(tuple(sides), free, self.tiled, others + skew, self.couplings)

    @property
    def size(self) -> int:
        return math.prod(self.sides)

    @property
    def spans(self) -> list[int]:
        """The values of each counter in the whole tile."""
        spans = list(self.sides)
        for counter, row in self.skews:
            others = (c for c in range(len(spans)) if c != counter)
            slide = sum(abs(row.coefficients[c]) * (self.sides[c] - 1) for c in others)
            spans[counter] = self.sides[counter] + slide
        return spans


@functools.lru_cache(maxsize=1024)
def _whole_tile(statement: Statement) -> Tile:
    """Gives the tile of all instances. In a triangle, a row is taken to be half as long as the longest."""
    couplings = []
    for first, second in itertools.permutations(range(statement.depth), 2):
        if any({first, second} <= constraint.counters for constraint in statement.domain):
            least, most = statement.solver.range(
                statement.points, Affine.of(first) - Affine.of(second)
            )
            couplings.append(
                (first, second, min(most - least + 1, statement.extents[second] // 2 + 1))
            )
    return Tile(tuple(statement.extents), tuple(range(statement.depth)), couplings=tuple(couplings))


@dataclass(frozen=True, slots=True)
class Site:
    """A site is a place in a schedule's tree, with the statements that pass through it."""

    pending: Pending
    tiles: Mapping[str, Tile]
    loops: tuple[Loop, ...] = ()  # those around it, outermost first

    @staticmethod
    def top(nest: LoopNest, is_exact: bool) -> Site:
        tiles = {statement.name: _whole_tile(statement) for statement in nest.body.statements}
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

    def are_aligned(self, body: Body, rows: Mapping[str, Row]) -> bool:
        """Tells whether the statements would all run on the same trips of an innermost loop, with no holes.

        If not, each trip needs tests, and the loop cannot have vectors.
        """
        ranges = set()
        for name, row in rows.items():
            statement, counter = body.named[name], self.tiles[name].counter_of(row)
            if counter is None or any(x.slope(counter) is None for x in statement.domain):
                return False
            coupled = frozenset(
                x for x in statement.domain if x.slope(counter) and len(x.terms) > 1
            )
            outer = [(loop.step, loop.row_of[name]) for loop in self.loops]
            moving = [own for _, own in outer if own.coefficients[counter]] + [row]
            others = {c for x in (*coupled, *(own.affine for own in moving)) for c in x.counters}
            fixing = [
                own for step, own in outer if step == 1 and any(own.coefficients[c] for c in others)
            ]
            ranges.add(
                (statement.ranges[counter], coupled, *(own.shift for own in moving + fixing))
            )
        return len(ranges) == 1

    @property
    def jammed(self) -> list[Loop]:
        return [loop for loop in self.loops if loop.is_jammed]

    @property
    def is_threaded(self) -> bool:
        return any(loop.kind in (Kind.PARALLEL, Kind.WAVEFRONT) for loop in self.loops)
