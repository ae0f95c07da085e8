"""Loops whose steps divide, since TVM guards every element of one that does not."""

import math
from functools import partial
from typing import NamedTuple

from codegen.exports.definitions import Definition
from tensor_ir.plan.nest import PlannedLoop
from tensor_ir.rounding import ceil_div, round_up
from tensor_ir.schedule import LoopKind

_WASTE = 1.04  # the most that rounding an axis up to whole outer tiles may add


class Tiling(NamedTuple):
    """A nest's loops, with steps that divide. `extents` are what its definition covers."""

    loops: list[PlannedLoop]
    extents: dict[str, int]
    is_adjusted: bool


def _distance(wanted: int, trips: int) -> float:
    return abs(math.log(trips / wanted))


def even_tiling(definition: Definition) -> Tiling:
    nest, is_root = definition.nest, definition.host is None
    loops, extents, is_adjusted = list(nest.space.loops), dict(nest.extents), False
    for axis, covered in nest.space.ranges.items():
        places = [n for n, loop in enumerate(loops) if loop.axis == axis]
        may_grow = is_root and bool(nest.reducer) and axis in definition.axes
        tile = math.prod(loops[n].trips if loops[n].kind is LoopKind.UNROLL else 1 for n in places)
        tile *= nest.space.lanes if nest.space.vector and nest.space.vector.axis == axis else 1
        if not may_grow and covered.size % tile and axis in definition.reduced:
            tile = 1
        count, step = ceil_div(covered.size, tile), 1
        for n in reversed(places):
            wanted = nest.space.lanes if loops[n] is nest.space.vector else loops[n].trips
            if loops[n].kind in (LoopKind.UNROLL, LoopKind.VECTOR):
                trips = (wanted if tile > 1 else 1) * (count if n == places[0] else 1)
            elif n == places[0]:
                trips = count
            else:
                slack = _WASTE if may_grow else 1
                dividing = (
                    d
                    for d in range(1, min(count, 4 * wanted) + 1)
                    if round_up(count, d) <= slack * count
                )
                trips = min(dividing, key=partial(_distance, wanted))
                count = ceil_div(count, trips)
            is_adjusted |= trips != wanted and n != places[0]
            loops[n], step = loops[n]._replace(step=step, trips=trips), step * trips
        extents[axis] = step if may_grow else extents[axis]
    return Tiling(loops, extents, is_adjusted)
