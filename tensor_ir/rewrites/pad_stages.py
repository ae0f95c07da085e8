"""Padding becomes a stage, so that a schedule can choose between a padded copy and masks."""

import math
from dataclasses import replace

from tensor_ir.expression import Axis, Expr, Read, map_reads
from tensor_ir.graph import FlatStage, Graph
from tensor_ir.index import Index

_MAX_GROWTH = 16  # a copy this much larger than its tensor is not worth offering


def pad_stages(graph: Graph) -> Graph:
    """Gives the bordered reads of one tensor in one stage a common padded copy.

    Y[y] = sum over r of pad(X[y+r-1], 0)   becomes   Y.pad0[d0] = pad(X[d0-1], 0)
                                                      Y[y] = sum over r of Y.pad0[y+r]
    """
    stages: list[FlatStage] = []
    for stage in graph.stages:
        groups: dict[Read, list[Read]] = {}
        for read in stage.reads:
            if read.border and read.tensor != stage.name:
                groups.setdefault(replace(read, indices=()), []).append(read)
        changes: dict[Read, Expr] = {}
        for number, group in enumerate(groups.values()):
            copy, group_changes = _padded_copy(graph, stage, group, f"{stage.name}.pad{number}")
            stages += copy
            changes |= group_changes
        stages.append(replace(stage, body=_with_changes(stage.body, changes)))
    return replace(graph, stages=tuple(stages))


def _with_changes(body: Expr, changes: dict[Read, Expr]) -> Expr:
    return map_reads(body, lambda read: changes.get(read, read))


def _padded_copy(
    graph: Graph, stage: FlatStage, group: list[Read], name: str
) -> tuple[list[FlatStage], dict[Read, Expr]]:
    shape = graph.shapes[group[0].tensor]
    ranges = [[read.indices[d].bounds(stage.extents) for read in group] for d in range(len(shape))]
    lows = [min(low for low, _ in bounds) for bounds in ranges]
    highs = [max(high for _, high in bounds) for bounds in ranges]
    if all(low >= 0 and high < n for low, high, n in zip(lows, highs, shape, strict=True)):
        return [], {read: Read(read.tensor, read.indices) for read in group}
    sizes = [high - low + 1 for low, high in zip(lows, highs, strict=True)]
    if math.prod(sizes) > _MAX_GROWTH * math.prod(shape) + 4096:
        return [], {}
    kept = [d for d, size in enumerate(sizes) if size > 1]
    source = [
        Index.of(f"d{d}") + low if d in kept else Index((), low) for d, low in enumerate(lows)
    ]
    axes = tuple(Axis(f"d{d}", sizes[d]) for d in kept)
    copy = FlatStage(name, axes, replace(group[0], indices=tuple(source)))
    return [copy], {r: Read(name, tuple(r.indices[d] - lows[d] for d in kept)) for r in group}
