"""Grows a legal tree for the statements of a site, from the outside in.

At each site, the statements that depend on each other in a cycle must share a loop, and others may be
fused. Each group then gets the first of these that applies, and growth goes on inside:

1. tiles for a product, which go to the tensor generator;
2. tiles for the caches, with a parallel loop or a wavefront;
3. strips for the threads;
4. a plain loop, which may be unrolled and jammed, or become a vector loop.
"""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from search_space.loops import tiling
from search_space.loops.group import Group
from search_space.loops.rows import successors
from search_space.loops.style import JAMS, VECTOR_UNROLLS, Style
from tensor_ir.errors import ScheduleError
from tensor_ir.loops.graphs import components
from tensor_ir.loops.kernel_calls import tile_limit, tile_of
from tensor_ir.loops.legality import Pending, Rows
from tensor_ir.loops.products import Axes, leaves_tiles, product_axes
from tensor_ir.loops.sites import Site
from tensor_ir.loops.statements import Body, Statement
from tensor_ir.loops.structure import MOST_COPIES
from tensor_ir.loops.tree import Kind, Loop, Node, Product, sorted_rows
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target

# This gives a schedule for the kernel of a statement's product, for tiles up to a limit, if it has one.
KernelChoice = Callable[[Statement, Axes, int], Schedule | None]

_LEAST_PRODUCT_SIDE = 12
_MOST_FUSED_CYCLES = 12
_MOST_LOOPS = 14  # beyond this depth no more tiles are added


@dataclass(frozen=True)
class Grower:
    """A grower makes trees in one style. It raises ScheduleError if its choices lead nowhere."""

    body: Body
    target: Target
    kernel_for: KernelChoice | None  # None if there are to be no products
    style: Style
    rng: random.Random

    def grow(self, site: Site) -> tuple[Node, ...]:
        """Gives the nodes that run all the statements of a site."""
        if not any(tile.free for tile in site.tiles.values()):
            return _in_order(site.pending, list(site.tiles))
        return tuple(node for group in self._groups(site) for node in self._nodes(group))

    @property
    def _threads(self) -> int:
        return self.target.threads if self.style.forks else 1

    def _whim(self) -> bool:
        return self.rng.random() < self.style.noise

    # Fusion.

    def _groups(self, site: Site) -> list[Group]:
        cycles = components(list(site.tiles), successors(site.pending.strict))
        groups = [Group(self.body, site.among(cycle), is_fused=False) for cycle in cycles]
        if self.style.fuses == self._whim() or any(self._products(group) for group in groups):
            return groups
        chosen = []
        while groups:
            counts = range(min(len(groups), _MOST_FUSED_CYCLES), 1, -1)
            runs = ((count, self._fused(site, groups[:count])) for count in counts)
            count, group = next((run for run in runs if run[1]), (1, None))
            chosen.append(group or groups[0])
            groups = groups[count:]
        return chosen

    def _fused(self, site: Site, parts: Sequence[Group]) -> Group | None:
        """Gives the parts as one group, if both ends share data with the rest and no parallelism is lost."""
        if not all(part.tile.free for part in parts):
            return None
        is_innermost = all(len(part.tile.free) == 1 for part in parts)
        least_bytes = 0 if is_innermost else self.target.l1_bytes
        if not all(_share_data(parts[:n], parts[n:], least_bytes) for n in (1, len(parts) - 1)):
            return None
        names = [name for part in parts for name in part.site.tiles]
        group = Group(self.body, site.among(names), is_fused=True)
        if not group.plain_rows:
            return None
        if is_innermost:
            is_lost = not self._is_vector(group) and any(map(self._is_vector, parts))
        else:
            had_threads = any(part.is_parallel for part in parts)
            is_lost = (
                tiling.may_fork(group, self._threads) and had_threads and not group.is_parallel
            )
        return None if is_lost else group

    def _is_vector(self, group: Group) -> bool:
        loops = (self._innermost(group.site, rows) for rows in group.plain_rows.values())
        return any(loop and loop.kind is Kind.VECTOR for loop in loops)

    # The loops of one group.

    def _nodes(self, group: Group) -> tuple[Node, ...]:
        site, threads = group.site, self._threads
        if not group.tile.free:
            return _in_order(site.pending, list(site.tiles))
        if products := self._products(group):
            return (*products, *self._leftovers(group))
        order = self.rng.sample(group.order, len(group.order)) if self._whim() else group.order
        loops: list[Loop] = []
        axes = self._product_axes(group)
        if axes and (batch := [c for c in order if c not in axes and c in group.plain_rows]):
            rows = group.plain_rows[batch[0]]
            is_parallel = tiling.may_fork(group, threads) and group.parallelism(rows) == 2
            loops = [
                Loop(sorted_rows(rows), (), kind=Kind.PARALLEL if is_parallel else Kind.SERIAL)
            ]
        elif axes:
            loops = tiling.product_tiles(group, axes, threads)
        may_tile = (
            len(site.loops) < _MOST_LOOPS
            and not site.jammed
            and (not group.tile.tiled or self._whim())
        )
        if not loops and may_tile and self.style.tiles != self._whim():
            loops = tiling.cache_tiles(group, threads, self.rng, self.style.noise)
        if not loops and tiling.may_fork(group, threads):
            loops = tiling.thread_strips(group, threads, order)
        return (self._nested(site, loops) if loops else self._plain_loop(group, order),)

    def _nested(self, site: Site, loops: Sequence[Loop]) -> Loop:
        """Puts loops inside one another, and grows the body of the last."""

        def around(body: tuple[Node, ...]) -> list[Loop]:
            chain = [replace(loops[-1], body=body)]
            for loop in reversed(loops[:-1]):
                chain.insert(0, replace(loop, body=(chain[0],)))
            return chain

        return around(self.grow(functools.reduce(Site.inside, around(()), site)))[0]

    def _plain_loop(self, group: Group, order: Sequence[int]) -> Loop:
        site = group.site
        for counter in order:
            rows = group.plain_rows.get(counter) or group.finder.rows(
                counter, [o.row_of for o in site.jammed]
            )
            if rows is None:
                continue
            if innermost := self._innermost(site, rows):
                return innermost
            loop = Loop(sorted_rows(rows), ())
            if (jam := self._jam(group, counter)) > 1:
                try:
                    return self._nested(site, [replace(loop, unroll=jam)])
                except ScheduleError:
                    pass
            return self._nested(site, [loop])
        raise ScheduleError("no loop keeps the dependences here")

    def _jam(self, group: Group, counter: int) -> int:
        """Gives the number of trips to jam. The style's is for the loop just outside the innermost."""
        around, inner = group.site.jammed, len(group.tile.free) - 1
        jam = (
            self.rng.choice(JAMS)
            if self._whim() and inner <= 2
            else self.style.jam
            if inner == 1
            else 1
        )
        is_allowed = len(around) < 2 and all(loop.unroll * jam <= MOST_COPIES for loop in around)
        return jam if is_allowed and inner and jam <= group.tile.sides[counter] else 1

    def _innermost(self, site: Site, rows: Rows) -> Loop | None:
        """Gives the loop with these rows if it is the last, as a vector loop if that is legal."""
        loop = Loop(sorted_rows(rows), ())
        inside = site.inside(loop)
        if any(tile.free for tile in inside.tiles.values()):
            return None
        loop = replace(loop, body=_in_order(inside.pending, list(site.tiles)))
        if not site.are_aligned(self.body, rows):
            return loop
        is_sum = any(d.is_reduction for d in site.pending.carried(rows))
        unroll = 1 if site.jammed else VECTOR_UNROLLS[-1] if is_sum else VECTOR_UNROLLS[1]
        vector = replace(
            loop,
            kind=Kind.VECTOR,
            unroll=self.rng.choice(VECTOR_UNROLLS) if self._whim() else unroll,
        )
        try:
            site.inside(vector)
        except ScheduleError:
            return loop
        return vector

    # Products.

    def _product_axes(self, group: Group) -> Axes | None:
        """Gives the axes of the largest product that the leader has among its free counters."""
        if not (self.kernel_for and self.style.hands_over) or group.site.jammed:
            return None
        tile = group.tile
        found = (
            axes
            for axes in product_axes(group.leader)
            if all(
                counter in tile.free and tile.sides[counter] >= _LEAST_PRODUCT_SIDE
                for counter in axes
            )
        )
        return max(found, key=lambda axes: (min(tile.sides[c] for c in axes), axes), default=None)

    def _products(self, group: Group) -> list[Product]:
        """Gives a product for each statement whose present tile can be one."""
        products, loops = [], group.site.loops
        if not (self.kernel_for and self.style.hands_over and loops and loops[-1].step > 1):
            return []
        for statement in (s for s in group.statements if len(group.site.tiles[s.name].tiled) >= 3):
            try:
                axes, sides = tile_of(statement, loops)
            except ScheduleError:
                continue
            if kernel := self.kernel_for(statement, axes, tile_limit(sides)):
                products.append(Product(statement.name, kernel))
        return products

    def _leftovers(self, group: Group) -> tuple[Node, ...]:
        """Gives the nodes for the tiles that products leave."""
        axes, site = self._product_axes(group), group.site
        if (
            axes
            and leaves_tiles(group.leader, axes, site.pending.strict)
            and (loops := tiling.leftover_tiles(group, axes))
        ):
            return (self._nested(site, loops),)
        plain = replace(self, style=self.style._replace(hands_over=False, tiles=False))
        return (plain._plain_loop(group, group.order),)


def _share_data(first: Sequence[Group], second: Sequence[Group], least_bytes: int) -> bool:
    """Tells whether two runs of groups use one array that is large, or that fusing them may shrink."""
    ours, theirs = (
        {element.array for group in own for s in group.statements for element in s.accesses}
        for own in (first, second)
    )
    shared = (first[0].body.arrays[name] for name in ours & theirs)
    return any(
        array.shape and (array.is_local or array.size_bytes > least_bytes) for array in shared
    )


def _in_order(pending: Pending, names: list[str]) -> tuple[str, ...]:
    """Orders statements that need no more loops."""
    cycles = components(names, successors(Pending(pending.tied).strict))
    if any(len(cycle) > 1 for cycle in cycles):
        raise ScheduleError("no order of these statements keeps their dependences")
    return tuple(cycle[0] for cycle in cycles)
