"""Chooses the loops over tiles for a group: for the caches, for products and for threads.

Each function gives loops with empty bodies, outermost first, or none if it does not apply.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from search_space.loops.group import Group
from tensor_ir.loops.legality import Rows
from tensor_ir.loops.products import TILE_LIMITS, Axes
from tensor_ir.loops.tree import Kind, Loop, sorted_rows
from tensor_ir.rounding import ceil_div, round_up

STEPS = sorted(size * 2**power for size in (2, 3) for power in range(24))

_LEAST_FORKED_INSTANCES = 8192  # less work is not worth waking the threads for
_TASKS_PER_THREAD = 4
_TASKS_PER_THREAD_WITH_PARTIALS = 1
_STRIP_MULTIPLE = 8  # a thread's share is a multiple of this, which suits vectors and jamming

# First guesses for the sides of a tile, which the search then changes.
_OUTER_SIDE = 16
_INNERMOST_SIDE = {2: 1024, 3: 512}  # by the number of free counters; with more, as with 3
_PRODUCT_SIDES = Axes(row=288, column=288, term=256)
_WAVEFRONT_PRODUCT_SIDE = 192  # a wavefront needs more tiles to keep the threads busy
_LEFTOVER_PRODUCT_SIDE = 24


def may_fork(group: Group, threads: int) -> bool:
    site = group.site
    work = sum(tile.size for tile in site.tiles.values())
    return threads > 1 and work >= _LEAST_FORKED_INSTANCES and not (site.is_threaded or site.jammed)


def thread_strips(group: Group, threads: int, order: Sequence[int]) -> list[Loop]:
    """Gives a parallel loop over strips of the first counter that allows one."""
    for counter in order:
        rows, side = group.plain_rows.get(counter), group.tile.sides[counter]
        if rows and side >= threads and (parallelism := group.parallelism(rows)):
            is_contiguous = counter == group.order[-1]  # its strips should stay long
            each = (
                _TASKS_PER_THREAD
                if parallelism == 2 and not is_contiguous
                else _TASKS_PER_THREAD_WITH_PARTIALS
            )
            step = ceil_div(side, threads * each)
            step = round_up(step, _STRIP_MULTIPLE) if step > _STRIP_MULTIPLE else step
            return [Loop(sorted_rows(rows), (), step, Kind.PARALLEL)]
    return []


def cache_tiles(group: Group, threads: int, rng: random.Random, noise: float) -> list[Loop]:
    """Gives tiles along as many counters as can be cut together, skewing them if need be."""
    tile = group.tile
    wanted = [c for c in tile.free if tile.sides[c] > 2 and rng.random() >= noise / 2]
    band = _band(group, wanted, may_skew=True)
    if len(band) < 2:
        return []
    steps = dict.fromkeys(band, _OUTER_SIDE)
    if (innermost := group.order[-1]) in band:
        steps[innermost] = _INNERMOST_SIDE[min(len(tile.free), max(_INNERMOST_SIDE))]
    steps = {
        c: max(2, min(step, tile.sides[c] if c == innermost else tile.sides[c] // 2))
        for c, step in steps.items()
    }
    if rng.random() < noise:
        steps = {
            counter: max(2, int(step * rng.choice((0.25, 0.5, 2, 4))))
            for counter, step in steps.items()
        }
    cut = (c for c in band if c not in tile.tiled or 2 * steps[c] <= tile.sides[c])
    loops = [Loop(sorted_rows(band[counter]), (), steps[counter]) for counter in cut]
    if not may_fork(group, threads):
        return loops
    return _threaded(group, loops, is_wavefront_inner=len(loops) > 2 and rng.random() < noise)


def product_tiles(group: Group, axes: Axes, threads: int) -> list[Loop]:
    """Gives tiles along those axes of the leader's product that are not yet small enough for a kernel."""
    tile = group.tile
    wanted = [c for c in axes if c not in tile.tiled or tile.sides[c] > TILE_LIMITS[-1]]
    band = _band(group, wanted, may_skew=False)
    is_wavefront = not any(group.parallelism(rows) == 2 for rows in band.values())
    loops = []
    for counter, rows in band.items():
        side = _PRODUCT_SIDES[axes.index(counter)]
        if is_wavefront and not group.site.is_threaded and len(band) > 1:
            side = _WAVEFRONT_PRODUCT_SIDE
        elif tile.sides[counter] <= TILE_LIMITS[-1] and (
            counter == axes.term or not may_fork(group, threads)
        ):
            side = max(2, group.leader.ranges[counter][1] + 1, tile.sides[counter])
        loops.append(Loop(sorted_rows(rows), (), min(side, TILE_LIMITS[-1])))
    return _threaded(group, loops) if loops and may_fork(group, threads) else loops


def leftover_tiles(group: Group, axes: Axes) -> list[Loop]:
    """Gives smaller tiles for what a product has left, so that a second one can take most of that."""
    if max(group.tile.sides) <= TILE_LIMITS[0]:
        return []
    band = _band(group, axes, may_skew=False)
    return [Loop(sorted_rows(rows), (), _LEFTOVER_PRODUCT_SIDE) for rows in band.values()]


def _band(group: Group, counters: Sequence[int], may_skew: bool) -> dict[int, Rows]:
    """Gives rows for those of the counters whose loops can be nested in any order."""
    band: dict[int, Rows] = {}
    for counter in counters:
        earlier = list(band.values())
        if rows := group.finder.rows(counter, earlier if may_skew else (), earlier):
            band[counter] = rows
    return band


def _threaded(group: Group, loops: list[Loop], is_wavefront_inner: bool = False) -> list[Loop]:
    """Makes up to two of a band's loops parallel and outermost, or else two of them a wavefront."""
    parallel = [loop for loop in loops if group.parallelism(loop.row_of) == 2][:2]
    if parallel:
        others = [loop for loop in loops if loop not in parallel]
        return [*(replace(loop, kind=Kind.PARALLEL) for loop in parallel), *others]
    if len(loops) > 1:
        place = int(is_wavefront_inner)
        loops[place] = replace(loops[place], kind=Kind.WAVEFRONT)
    return loops
