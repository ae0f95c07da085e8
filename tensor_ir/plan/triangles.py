"""Ends the loops of a CPU's nest at the diagonal, where only its lower triangle is ever used.

That is so if its one reader is `C[i,j] = where(j <= i, L[i,j], L[j,i])`, as the rewrite `mirror`
leaves it. A block of rows then computes the columns up to its last row, provided that the loop over
those blocks lies outside all loops over the columns.
"""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

from tensor_ir.expression import Call
from tensor_ir.graph import Graph
from tensor_ir.horizons import Horizon
from tensor_ir.index import Index
from tensor_ir.plan.masked_blocks import depth_before, last_end
from tensor_ir.plan.nest import Loops
from tensor_ir.plan.placement import Placed
from tensor_ir.rewrites.mirror import mirrored
from tensor_ir.schedule import PlaceKind, Schedule


@functools.lru_cache(maxsize=64)
def diagonals(graph: Graph) -> Mapping[str, Horizon]:
    """Gives the stages of which only the lower triangle is used, each with where its columns end."""
    found = {}
    for reader in graph.stages:
        chooses = isinstance(reader.body, Call) and reader.body.function == "where"
        lower = graph.stage.get(reader.reads[0].tensor) if chooses and reader.reads else None
        if not (lower and lower.reducer and lower.axes == reader.axes) or reader.reducer:
            continue
        readers = [s for s in graph.stages if any(read.tensor == lower.name for read in s.reads)]
        if len(readers) == 1 and lower.name not in graph.output_names:
            for row, column in itertools.combinations([axis.name for axis in lower.axes], 2):
                if reader.body == mirrored(lower, row, column):
                    found[lower.name] = Horizon(column, Index.of(row) + 1)
    return found


def ending_at_diagonals(
    graph: Graph, schedule: Schedule, placed: Mapping[str, Placed]
) -> dict[str, Loops]:
    """Gives new loops for the nests at the root that can stop at their diagonal.

    One cannot if a sibling shares its loops, since that needs all its tiles.
    """
    spaces = {}
    for name, horizon in diagonals(graph).items():
        if any(stage.place[:2] == (PlaceKind.WITH, name) for stage in schedule.stages):
            continue
        site, space, extents = placed[name].site, placed[name].space, graph.stage[name].extents
        deepest = depth_before(space, horizon.axis)
        # Parallel loops are one loop, so the columns can end only inside them all.
        if not site and not space.horizon and deepest >= len(space.parallel):
            ends = tuple(last_end(horizon, space, depth, extents) for depth in range(deepest + 1))
            if ends[-1].terms:
                spaces[name] = replace(space, horizon=(horizon.axis, ends))
    return spaces
