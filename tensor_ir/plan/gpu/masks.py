"""Works out which trips of a softmax's loop meet only masked scores, so that a block can skip them.

Under the causal mask `j - i <= 0`, the block of rows 128 to 255 needs only the keys up to 255.
"""

import statistics
from collections import defaultdict
from typing import NamedTuple

from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.plan.nest import Nest
from tensor_ir.softmax import SOFTMAX_REDUCERS, SoftmaxTerms

_SAMPLED_BLOCKS = 16  # over which the share of visible trips is averaged


class TripBound(NamedTuple):
    """A mask as a loop sees it: trip t is wholly masked if `slope * t + rest` is above 0."""

    slope: int  # never 0
    rest: Index  # in the counters of the loops around


def trip_bounds(graph: Graph, nest: Nest, depth: int) -> list[TripBound]:
    """Gives a bound from each mask that the loop at `depth` moves, if it reduces a softmax."""
    space, loop = nest.space, nest.space.loops[depth]
    if nest.reducer not in SOFTMAX_REDUCERS or not loop.reduces:
        return []
    bounds = []
    for mask in SoftmaxTerms.of(graph.stage[nest.name].body).masks:
        least = mask.substitute({axis: space.position(axis, depth + 1) for axis in space.ranges})
        spans = space.spans[depth + 1]
        least += sum(min(mask.slope(axis) or 0, 0) * (span - 1) for axis, span in spans.items())
        if slope := least.slope(loop.counter):
            bounds.append(TripBound(slope, least - Index.of(loop.counter, slope)))
    return bounds


def visible_trips(graph: Graph, nest: Nest, depth: int) -> int:
    """Estimates how many trips of the loop at `depth` an average block runs."""
    count, hidden = nest.space.loops[depth].trips, 0.0
    trips = defaultdict(lambda: 1, {loop.counter: loop.trips for loop in nest.space.loops})
    for slope, rest in trip_bounds(graph, nest, depth):
        low, high = rest.bounds(trips)
        rests = (low + (high - low) * (n + 0.5) / _SAMPLED_BLOCKS for n in range(_SAMPLED_BLOCKS))
        skipped = (count - 1 + at / slope if slope > 0 else at / -slope for at in rests)
        hidden += statistics.fmean(min(max(number, 0), count) for number in skipped)
    return max(round(count - hidden), 1)


def grows_with_blocks(graph: Graph, launch: Nest) -> bool:
    """Tells whether later blocks skip fewer trips, so that they had better start first."""
    depths = range(len(launch.space.walking))
    rests = [rest for d in depths for slope, rest in trip_bounds(graph, launch, d) if slope > 0]
    return any(
        (rest.slope(loop.counter) or 0) < 0 for rest in rests for loop in launch.space.parallel
    )
