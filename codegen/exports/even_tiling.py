"""Changes a nest's steps so that they divide, since TVM guards every element of a loop that does not.

    i over 96 by 40, then by 8   becomes   i over 96 by 48, then by 8

The register tile is kept where it can be, and each loop around it takes the nearest number of trips
that divides. A reduction at the root may also grow its axes to whole tiles.
"""

import math
from functools import partial
from typing import NamedTuple

from codegen.exports.definitions import Definition, register_tile
from tensor_ir.plan.nest import PlannedLoop
from tensor_ir.rounding import ceil_div, round_up
from tensor_ir.schedule import LoopKind

_WASTE = 1.04  # the most that rounding an axis up to whole outer tiles may add
_MOST_GROWTH = 4  # a loop takes at most this many times its planned trips


class Tiling(NamedTuple):
    """A tiling is a nest's loops, with steps that divide. `extents` are what its definition covers."""

    loops: list[PlannedLoop]
    extents: dict[str, int]
    is_adjusted: bool


def _distance(wanted: int, trips: int) -> float:
    return abs(math.log(trips / wanted))


def even_tiling(definition: Definition) -> Tiling:
    """Gives the tiling that is nearest to the definition's own loops."""
    nest, is_root = definition.nest, definition.consumer is None
    loops, extents, is_adjusted = list(nest.space.loops), dict(nest.extents), False
    for axis, covered in nest.space.ranges.items():
        places = [n for n, loop in enumerate(loops) if loop.axis == axis]
        may_grow = is_root and bool(nest.reducer) and axis in definition.axes
        tile = register_tile(nest, axis)
        if not may_grow and covered.size % tile and axis in definition.reduced:
            tile = 1
        # From the inside out, each loop takes a factor of the `count` of register tiles.
        count, step = ceil_div(covered.size, tile), 1
        for n in reversed(places):
            wanted = nest.space.lanes if loops[n] is nest.space.vector else loops[n].trips
            if loops[n].kind in (LoopKind.UNROLL, LoopKind.VECTOR):
                trips = wanted if tile > 1 else 1
                if n == places[0]:
                    trips *= count
            elif n == places[0]:
                trips = count
            else:
                slack = _WASTE if may_grow else 1
                dividing = (
                    d
                    for d in range(1, min(count, _MOST_GROWTH * wanted) + 1)
                    if round_up(count, d) <= slack * count
                )
                trips = min(dividing, key=partial(_distance, wanted))
                count = ceil_div(count, trips)
            is_adjusted |= trips != wanted and n != places[0]
            loops[n], step = loops[n]._replace(step=step, trips=trips), step * trips
        if may_grow:
            extents[axis] = step
    return Tiling(loops, extents, is_adjusted)
