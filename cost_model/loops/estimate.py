"""Adds up the time of a schedule: arithmetic, the traffic into each cache, and what threads cost.

Traffic follows the usual rule. Going down the tree, the first loop one trip of which fits in a cache brings
its whole footprint in once for each time that it runs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from cost_model import machine
from cost_model.features import Features
from cost_model.loops import arithmetic
from cost_model.loops.footprints import Footprint, footprint
from tensor_ir.loops.kernel_calls import tile_of
from tensor_ir.loops.products import addends_of, leaves_tiles
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.sites import Site, instance_count
from tensor_ir.loops.storage import storage_of
from tensor_ir.loops.structure import widths_of
from tensor_ir.loops.tree import Kind, Loop, LoopSchedule, Node, Product, band_of, names_in, walk
from tensor_ir.targets.cpu import Target

_USABLE_CACHE = (0.8, 0.8, 0.5)  # of each level; the last is shared with other programs too
_BYTES_PER_CYCLE = (48, 13, 4.5)  # into one core's first, second and third level
_RUN_CYCLES = (0, 30, 350)  # until a prefetcher follows a new run of addresses
_WRITE_BACK = (0.3, 0.5, 0.7)  # the cost of a written byte's way out, relative to its way in
# A prefetcher runs only so far ahead of each stream, so a few at once get more of the bandwidth.
_LONE_STREAM_SLOWDOWN, _MOST_USEFUL_JAM = 0.5, 4
_CORES_FILLING_MEMORY = 6
_UNHIDDEN = 0.45  # of the time of the resources that are not the busiest
_FORK_CYCLES, _TASK_CYCLES = 12_000, 300  # the first includes moving the data to the other cores
_TRIP_CYCLES = 6  # of a loop that is not innermost
_DIAGONAL_TILES = (
    2.2  # in a triangular product, for each row of tiles and relative to its mean length
)
_MOST_SCRATCH_BYTES, _SCRATCH_PER_ARGUMENT_BYTE = 2**27, 4
_HOPELESS_CYCLES = 1e15


@dataclass(slots=True)
class Cycles:
    """The cycles that each resource takes, after the threads have shared them."""

    loops: float = 0
    products: float = 0
    second_cache: float = 0
    third_cache: float = 0
    memory: float = 0
    threads: float = 0  # starting them, and gathering their partial results

    @property
    def total(self) -> float:
        busy = (self.loops, self.second_cache, self.third_cache, self.memory)
        return max(busy) + _UNHIDDEN * (sum(busy) - max(busy)) + self.products + self.threads


class Estimator:
    """Estimates the schedules of one nest on one target."""

    def __init__(self, nest: LoopNest, target: Target) -> None:
        self._nest, self._target = nest, target
        self._known: dict[tuple[Node, bool], Cycles] = {}

    def cycles(self, schedule: LoopSchedule) -> list[Cycles]:
        """Gives the cycles of each nest at the top of a schedule."""
        for node in schedule.nests:
            if (node, schedule.is_exact) not in self._known:
                walker = _Walker(self._nest, self._target, schedule, node)
                self._known[node, schedule.is_exact] = walker.cycles
        return [self._known[node, schedule.is_exact] for node in schedule.nests]

    def seconds(self, schedule: LoopSchedule) -> float:
        return max(1, sum(own.total for own in self.cycles(schedule))) / machine.CYCLES_PER_S

    def features(self, schedule: LoopSchedule) -> Features:
        """Gives the estimate, each resource's share of it, and the numbers of the costliest nest."""
        nests = self.cycles(schedule)
        total = max(1, sum(own.total for own in nests))
        shares = [sum(column) / total for column in zip(*map(astuple, nests), strict=True)]
        costliest = max(zip(nests, schedule.nests, strict=True), key=lambda pair: pair[0].total)[1]
        loops = [node for node in walk([costliest]) if isinstance(node, Loop)]
        steps = [*(math.log2(loop.step) for loop in loops if loop.step > 1), 0, 0, 0, 0][:4]
        unrolls = [max((o.unroll for o in loops if o.kind is kind), default=0) for kind in Kind]
        numbers = (*shares, *steps, *unrolls, len(loops), len(nests), bool(schedule.numba))
        return Features(self.seconds(schedule), tuple(map(float, numbers)))


class _Walker:
    """Walks one of a schedule's nests, and leaves its cost in `cycles`."""

    def __init__(self, nest: LoopNest, target: Target, schedule: LoopSchedule, node: Node) -> None:
        self._body, self._target, self.cycles = nest.body, target, Cycles()
        body, site = nest.body, Site.top(nest, schedule.is_exact).among(list(names_in(node)))
        used = {element.array for name in site.tiles for element in body.named[name].accesses}

        def width(loop: Loop) -> int:
            return max([loop.unroll, *widths_of(loop, body, target)])

        stored = (
            storage_of(body.arrays[name], body.statements, schedule.nests, width).stored
            for name in used
        )
        self._stored_bytes = {array.name: array.size_bytes for array in stored}
        caches = (target.l1_bytes, target.l2_bytes, target.l3_bytes / target.threads)
        self._capacities = [share * size for share, size in zip(_USABLE_CACHE, caches, strict=True)]
        self._body_cost([node], site, dict.fromkeys(site.tiles, 1.0), speedup=1, levels=len(caches))
        expanded = sum(
            size for name, size in self._stored_bytes.items() if body.arrays[name].is_expanded
        )
        given = sum(array.size_bytes for array in body.arrays.values() if not array.is_expanded)
        if expanded > _MOST_SCRATCH_BYTES + _SCRATCH_PER_ARGUMENT_BYTE * given:
            self.cycles.threads += _HOPELESS_CYCLES

    def _passes(self, site: Site, shares: Mapping[str, float]) -> float:
        """Gives how often a site is reached."""
        named = self._body.named
        return max(
            shares[name] * instance_count(named[name]) / tile.size
            for name, tile in site.tiles.items()
        )

    def _body_cost(
        self,
        nodes: Sequence[Node],
        site: Site,
        shares: Mapping[str, float],
        speedup: float,
        levels: int,
    ) -> None:
        """Adds the cost of some nodes. The traffic into the first so many `levels` is still to be found.

        `shares` has the share of each statement's instances that products have left.
        """
        for node in nodes:
            own = site.among(list(names_in(node)))
            if isinstance(node, Product):
                shares = self._product_cost(node, own, site, shares, speedup, levels)
            elif isinstance(node, Loop):
                self._loop_cost(node, own, shares, speedup, levels)
            else:
                statement = self._body.named[node]
                count = shares[node] * instance_count(statement)
                self.cycles.loops += count * arithmetic.instance_cycles(statement) / speedup
                self._add_traffic(
                    range(levels), self._footprint(own), self._passes(own, shares), speedup
                )

    def _loop_cost(
        self, loop: Loop, site: Site, shares: Mapping[str, float], speedup: float, levels: int
    ) -> None:
        passes, inside = self._passes(site, shares), site.inside(loop)
        if not passes:
            return
        if loop.kind in (Kind.PARALLEL, Kind.WAVEFRONT) and not site.is_threaded:
            speedup = self._threads_cost(loop, site, passes)
        if levels:
            occupied = self._footprint(inside).occupied_bytes
            missing = (
                0
                if loop.is_innermost
                else sum(occupied > size for size in self._capacities[:levels])
            )
            slowdown = 1 + _LONE_STREAM_SLOWDOWN / self._streams(loop, site)
            self._add_traffic(
                range(missing, levels), self._footprint(site), passes * slowdown, speedup
            )
            levels = missing
        if loop.is_innermost:
            self.cycles.loops += (
                passes * arithmetic.pass_cycles(self._body, loop, site, self._target) / speedup
            )
        else:
            self.cycles.loops += self._passes(inside, shares) * _TRIP_CYCLES / speedup
            self._body_cost(loop.body, inside, shares, speedup, levels)

    def _streams(self, loop: Loop, site: Site) -> int:
        """Gives how many long runs of addresses a loop's largest statement reads side by side."""
        name = max(site.tiles, key=lambda own: site.tiles[own].size)
        loops = (
            n for n in (*site.loops, *walk([loop])) if isinstance(n, Loop) and name in n.row_of
        )
        arrays = {element.array for element in self._body.named[name].accesses}
        large = sum(self._stored_bytes[array] > self._target.l2_bytes for array in arrays)
        return max(large, 1) * min(
            _MOST_USEFUL_JAM, math.prod(n.unroll for n in loops if n.is_jammed)
        )

    def _footprint(self, site: Site) -> Footprint:
        return footprint(self._body, site.tiles, self._stored_bytes)

    def _add_traffic(
        self, levels: range, touched: Footprint, passes: float, speedup: float
    ) -> None:
        cycles = [0.0] * len(self._capacities)
        for level in levels:
            moved = touched.size_bytes + _WRITE_BACK[level] * touched.written_bytes
            cycles[level] = passes * (
                moved / _BYTES_PER_CYCLE[level] + touched.runs * _RUN_CYCLES[level]
            )
        self.cycles.second_cache += cycles[0] / speedup
        self.cycles.third_cache += cycles[1] / speedup
        self.cycles.memory += cycles[2] / min(speedup, _CORES_FILLING_MEMORY)

    def _threads_cost(self, loop: Loop, site: Site, passes: float) -> float:
        """Adds the cost of starting a band's threads, and gives how many times faster they make it."""
        leader = max(site.tiles, key=lambda name: site.tiles[name].size)
        statement, tile, trips = self._body.named[leader], site.tiles[leader], list[float]()
        for own in band_of(loop):
            counter = tile.counter_of(own.row_of[leader])
            trips.append(1 if counter is None else max(1, tile.sides[counter] / own.step))
            tile = tile.inside(own.row_of[leader], own)
        filled = instance_count(statement) / math.prod(statement.extents)
        tasks, threads = math.prod(trips), self._target.threads
        if loop.kind is Kind.WAVEFRONT:
            self.cycles.threads += passes * sum(trips) * _FORK_CYCLES
            busy = min(threads, *trips)
            return max(1, busy / (1 + (busy - 1) * sum(trips) / (2 * tasks * math.sqrt(filled))))
        if tasks <= 1:
            return 1
        summed = {d.source.target.array for d in site.pending.carried(loop.row_of)}
        partial_bytes = tasks * sum(self._stored_bytes[name] for name in summed)
        self.cycles.threads += passes * (
            _FORK_CYCLES + tasks * _TASK_CYCLES + 2 * partial_bytes / _BYTES_PER_CYCLE[1]
        )
        rounds = math.ceil(tasks / threads) if tasks < 2 * threads else tasks / threads
        uneven = 0.25 if filled > 0.9 else 1  # tasks that the threads wait for at the end
        return max(1, tasks / (rounds + uneven * (threads - 1) / threads))

    def _product_cost(
        self,
        product: Product,
        own: Site,
        site: Site,
        shares: Mapping[str, float],
        speedup: float,
        levels: int,
    ) -> Mapping[str, float]:
        """Adds the cost of a product, and gives the shares that it leaves."""
        name, statement = product.statement, self._body.named[product.statement]
        axes, sides = tile_of(statement, site.loops)
        left = 0.0
        if leaves_tiles(statement, axes, site.pending.strict):
            left = min(shares[name], _DIAGONAL_TILES * max(sides) / statement.extents[axes.term])
        taken = {name: shares[name] - left}
        terms = taken[name] * instance_count(statement) * len(addends_of(statement, axes))
        if instance_count(statement) < math.prod(statement.extents):  # whole squares on a diagonal
            terms *= 1 + max(sides[:2]) / statement.extents[axes.row]
        cycles = arithmetic.term_cycles(sides, statement.target.dtype, self._target)
        self.cycles.products += terms * cycles / speedup
        self._add_traffic(range(1, levels), self._footprint(own), self._passes(own, taken), speedup)
        return {**shares, name: left}
