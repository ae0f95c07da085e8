"""Ends the loops of a CPU's nests where a mask hides all the rest, as `tensor_ir.horizons` allows.

Under a causal mask, the block of rows 128 to 255 computes only the scores of the keys up to 255. A nest
that stores its elements stops at the horizon of its last row, so it fills a whole rectangle. One that
reduces them stops at that of each register tile's last row.
"""

from collections.abc import Mapping
from dataclasses import replace

from tensor_ir import limits
from tensor_ir.graph import Graph
from tensor_ir.horizons import Horizon, horizons
from tensor_ir.index import Index
from tensor_ir.plan.nest import Loops
from tensor_ir.plan.placement import Placed
from tensor_ir.schedule import PlaceKind, Schedule


def skipping_masked_blocks(
    graph: Graph, schedule: Schedule, placed: Mapping[str, Placed]
) -> dict[str, Loops]:
    """Gives new loops for the nests that can stop early, or none if these places do not allow it."""
    masked = {name: horizon for name, horizon in horizons(graph).items() if name in placed}
    if any(s.place.kind is PlaceKind.WITH for s in schedule.stages if s.stage in masked):
        return {}
    reducing = {
        name: depth_before(placed[name].space, horizon.axis)
        for name, horizon in masked.items()
        if any(axis.name == horizon.axis for axis in graph.stage[name].reduced)
    }

    def end(name: str, depth: int) -> Index:
        return last_end(masked[name], placed[name].space, depth, graph.stage[name].extents)

    spaces = {}
    for name, (axis, _) in masked.items():
        site, space = placed[name].site, placed[name].space
        if any(depth > reducing.get(owner, depth) for owner, depth in site):
            return {}  # the owner has chosen its keys before it knows which rows this nest has
        if name in reducing:
            ends = tuple(end(name, depth) for depth in range(reducing[name] + 1))
            spaces[name] = replace(space, horizon=(axis, ends))
        else:  # inside a nest that stores a rectangle, it has to cover that one's keys
            outermost = next((o for o, _ in site if o in masked and o not in reducing), name)
            covered = space.ranges[axis].up_to(end(outermost, 0))
            spaces[name] = replace(space, ranges={**space.ranges, axis: covered})
    return spaces


def depth_before(space: Loops, axis: str) -> int:
    """Counts the loops outside the accumulators that come before the first one along an axis."""
    own = (depth for depth, loop in enumerate(space.loops) if loop.axis == axis)
    return min(next(own, space.tile_depth), space.tile_depth)


def last_end(horizon: Horizon, space: Loops, depth: int, extents: Mapping[str, int]) -> Index:
    """Gives the furthest horizon of the rows inside a nest's first `depth` loops, and at least 1."""
    rows = {}
    for axis in horizon.end.variables():
        rows[axis] = space.position(axis, depth)
        if (horizon.end.slope(axis) or 0) > 0:
            rows[axis] = (rows[axis] + (space.spans[depth][axis] - 1)).clamped(extents[axis])
    return (horizon.end.substitute(rows) - 1).clamped(limits.INDEX_MAGNITUDE) + 1
