"""Makes padding a stage, so that a schedule can choose between a padded copy and masks.

    Y[y] = sum over r of pad(X[y+r-1], 0)   becomes   Y.pad0[d0] = pad(X[d0-1], 0)
                                                      Y[y] = sum over r of Y.pad0[y+r]

Placing the new stage gives the copy, and inlining it gives the masks. `clamp` is treated alike.
"""

import math
from collections.abc import Set
from dataclasses import replace

from tensor_ir.errors import VariableSizeError
from tensor_ir.expression import Axis, Expr, Read, map_reads
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index
from tilewright_runtime.sizes import capacities, least, most

# A copy is not worth offering if it is this many times the size of its tensor, beyond a few
# elements that cost nothing.
_MAX_GROWTH = 16
_FREE_ELEMENTS = 4096


def pad_stages(graph: Graph, chosen: Set[str]) -> Graph:
    """Gives each chosen stage a padded copy of each tensor that it reads past its borders."""
    return graph.with_replaced_stages(chosen, lambda stage: _with_padded_copies(graph, stage))


def _with_padded_copies(graph: Graph, stage: FlatStage) -> list[FlatStage]:
    """Gives the stage's padded copies, and then the stage as it reads them."""
    groups: dict[Read, list[Read]] = {}  # the reads that share a tensor, a border and a fill
    for read in stage.reads:
        if read.border and read.tensor != stage.name:
            groups.setdefault(replace(read, indices=()), []).append(read)
    copies: list[FlatStage] = []
    changes: dict[Read, Expr] = {}
    for number, group in enumerate(groups.values()):
        name = unused_id(f"{stage.name}.pad{number}", graph.stage)
        copy, group_changes = _padded_copy(graph, stage, group, name)
        copies += copy
        changes |= group_changes
    body = map_reads(stage.body, lambda read: changes.get(read, read))
    return [*copies, replace(stage, body=body)]


def _padded_copy(
    graph: Graph, stage: FlatStage, group: list[Read], name: str
) -> tuple[list[FlatStage], dict[Read, Expr]]:
    """Gives a copy that covers a group of reads, and what each of the reads becomes.

    There is no copy if it would be too large, or if the reads never leave their tensor. In the
    second case they only lose their border.
    """
    shape = graph.sized_shapes[group[0].tensor]
    ranges = [[read.indices[d].reach(stage.lengths) for read in group] for d in range(len(shape))]
    try:
        lows = [min(low for low, _ in bounds) for bounds in ranges]
        highs = [max(high for _, high in bounds) for bounds in ranges]
    except VariableSizeError:  # which read goes furthest depends on the call
        return [], {}
    ends = zip(lows, highs, shape, strict=True)
    if all(least(low) >= 0 and most(high - n) < 0 for low, high, n in ends):
        return [], {read: Read(read.tensor, read.indices) for read in group}
    sizes = [high - low + 1 for low, high in zip(lows, highs, strict=True)]
    if stage.region or any(least(size) < 0 for size in sizes):
        return [], {}
    if math.prod(capacities(sizes)) > _MAX_GROWTH * math.prod(capacities(shape)) + _FREE_ELEMENTS:
        return [], {}
    kept = [d for d, size in enumerate(sizes) if size != 1]
    source = [
        Index.of(f"d{d}") + low if d in kept else Index.of_size(low) for d, low in enumerate(lows)
    ]
    axes = tuple(Axis(f"d{d}", sizes[d]) for d in kept)
    copy = FlatStage(name, axes, replace(group[0], indices=tuple(source)))
    return [copy], {r: Read(name, tuple(r.indices[d] - lows[d] for d in kept)) for r in group}
