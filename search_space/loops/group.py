"""A group of statements that are to share a loop, with what the choice of that loop depends on."""

from __future__ import annotations

from dataclasses import dataclass

from search_space.loops.rows import Question
from tensor_ir.errors import ScheduleError
from tensor_ir.loops.legality import Rows
from tensor_ir.loops.partials import summed_arrays
from tensor_ir.loops.sites import Site, Tile, instance_count
from tensor_ir.loops.statements import Body, Statement
from tensor_ir.loops.tree import Kind, Loop, sorted_rows
from tilewright_runtime.caching import cached_property

_STRIDED_COST = 8  # of an access that jumps, relative to one that moves on by an element
_MOST_PARTIAL_BYTES = 2**20  # of an array that each task of a parallel loop has a copy of


@dataclass(frozen=True)
class Group:
    """A group is the statements of a site. If it `is_fused`, they could also have separate loops."""

    body: Body
    site: Site
    is_fused: bool

    @cached_property
    def statements(self) -> list[Statement]:
        return [self.body.named[name] for name in self.site.tiles]

    @cached_property
    def leader(self) -> Statement:
        """The statement with the most loops still to come, and of those the one that runs most often."""
        return max(
            self.statements, key=lambda s: (len(self.site.tiles[s.name].free), instance_count(s))
        )

    @property
    def tile(self) -> Tile:
        return self.site.tiles[self.leader.name]

    @cached_property
    def finder(self) -> Question:
        free = tuple((name, tile.free) for name, tile in self.site.tiles.items())
        return Question(self.body, self.site.pending, free, self.leader, self.is_fused)

    @cached_property
    def order(self) -> list[int]:
        """The leader's free counters as the source nests them, but with the best one for vectors last."""
        free = self.tile.free
        written = self.body.offset(self.leader.target)
        offsets = [self.body.offset(e) for e in self.leader.accesses]
        long = [c for c in free if self.tile.sides[c] > _STRIDED_COST // 2] or free

        def cost(counter: int) -> tuple[int, bool, int]:
            slopes = [offset.slope(counter) for offset in offsets]
            jumps = sum(slope not in (0, 1, -1) for slope in slopes)
            return (
                jumps if any(slope != 0 for slope in slopes) else len(slopes) + 1,
                written.slope(counter) == 0,
                -counter,
            )

        innermost = min(long, key=cost)
        return [*(counter for counter in free if counter != innermost), innermost]

    def parallelism(self, rows: Rows) -> int:
        """Gives 2 if a loop's trips are independent, 1 if they are once each has partial sums, or else 0."""
        if any(not d.is_reduction for d in self.site.pending.carried(rows)):
            return 0
        try:
            summed = summed_arrays(
                self.body, [Loop(sorted_rows(rows), (), kind=Kind.PARALLEL)], self.site.pending
            )
        except ScheduleError:
            return 0
        if not summed:
            return 2
        return int(sum(self.body.arrays[name].size_bytes for name in summed) <= _MOST_PARTIAL_BYTES)

    @cached_property
    def plain_rows(self) -> dict[int, Rows]:
        """The rows of each loop that is legal here without skewing, by the leader's counter in `order`."""
        found = {counter: self.finder.rows(counter) for counter in self.order}
        return {counter: rows for counter, rows in found.items() if rows}

    @cached_property
    def is_parallel(self) -> bool:
        return any(map(self.parallelism, self.plain_rows.values()))
