"""Merges axes that always travel together, so that a 1x1 convolution becomes a matrix product.

    Y[f,y,x] = sum over c of X[c,y,x] * W[f,c]   becomes   Y[f,y_x] = sum over c of X[c,y_x] * W[f,c]

The dimensions that such axes index merge too, and with them the axes of every other stage that
reads or writes those tensors. No element moves.
"""

import itertools
from collections.abc import Set
from dataclasses import replace
from typing import TypeAlias

from tensor_ir.expression import Axis, Expr, Read, indices_of, map_reads, walk
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index

_DimensionPair: TypeAlias = tuple[str, int]  # a tensor, and the first of two neighbours
_AxisPair: TypeAlias = tuple[str, str, str]  # a stage, an outer axis and an inner axis


def merge_axes(graph: Graph, chosen: Set[str]) -> Graph:
    """Merges each pair of axes of the chosen stages that can be, and all that must follow suit."""
    while group := _mergeable_group(graph, chosen):
        graph = _merge(graph, *group)
    return graph


def _mergeable_group(
    graph: Graph, chosen: Set[str]
) -> tuple[set[_AxisPair], set[_DimensionPair]] | None:
    """Finds a pair of axes that can merge, with all the pairs that must merge along with it."""
    accesses: dict[str, list[tuple[FlatStage, Read]]] = {name: [] for name in graph.shapes}
    for stage in graph.stages:
        for access in _accesses(stage):
            accesses[access.tensor].append((stage, access))
    refused: set[_AxisPair] = set()
    for stage in graph.stages:
        if stage.name not in chosen:
            continue
        for axes in (stage.axes, stage.reduced):
            for outer, inner in itertools.pairwise(axes):
                start = (stage.name, outer.name, inner.name)
                if start not in refused and (group := _closure(graph, accesses, start, refused)):
                    return group
    return None


def _accesses(stage: FlatStage) -> list[Read]:
    return [stage.write, *stage.reads]


def _closure(
    graph: Graph,
    accesses: dict[str, list[tuple[FlatStage, Read]]],
    start: _AxisPair,
    refused: set[_AxisPair],
) -> tuple[set[_AxisPair], set[_DimensionPair]] | None:
    """Gives all the axes and dimensions that must merge if `start` does.

    If some of them cannot, it gives None, and adds the axes to `refused` so that they are not tried
    again.
    """
    axes, pending = {start}, [start]
    dimensions: set[_DimensionPair] = set()
    while pending:
        found = _paired_dimensions(graph, pending.pop())
        if found is None:
            refused |= axes
            return None
        for tensor, first in found - dimensions:
            for stage, access in accesses[tensor]:
                outer, inner = (index.variable for index in access.indices[first : first + 2])
                if outer is None or inner is None or outer == inner:
                    refused |= axes
                    return None
                if (pair := (stage.name, outer, inner)) not in axes:
                    axes.add(pair)
                    pending.append(pair)
        dimensions |= found
    # Pairs that share an axis, as in X[i,j,k] * X[j,k,i], cannot all be merged.
    members = [(stage, axis) for stage, *pair in axes for axis in pair]
    overlapping = any((tensor, first + 1) in dimensions for tensor, first in dimensions)
    return None if overlapping or len(set(members)) < len(members) else (axes, dimensions)


def _paired_dimensions(graph: Graph, pair: _AxisPair) -> set[_DimensionPair] | None:
    """Gives the dimensions that two axes index, or None unless they always do so whole and adjacent."""
    stage, names = graph.stage[pair[0]], pair[1:]
    for node in walk(stage.body):
        used = (name for index in indices_of(node) for name in index.variables())
        if not isinstance(node, Read) and any(name in names for name in used):
            return None
    found = set()
    for access in _accesses(stage):
        using = [
            d for d, i in enumerate(access.indices) if not set(names).isdisjoint(i.variables())
        ]
        if not using:
            continue
        side_by_side = slice(using[0], using[0] + 2)
        if (
            len(using) != 2
            or tuple(index.variable for index in access.indices[side_by_side]) != names
            or graph.sized_shapes[access.tensor][side_by_side]
            != tuple(stage.lengths[n] for n in names)
        ):
            return None
        found.add((access.tensor, using[0]))
    return found


def _merge(graph: Graph, pairs: set[_AxisPair], dimensions: set[_DimensionPair]) -> Graph:
    """Gives the graph with each of these pairs of axes, and of dimensions, made into one."""

    def merged_read(read: Read) -> Expr:
        indices = list(read.indices)
        for first in reversed(range(len(indices))):
            if (read.tensor, first) in dimensions:
                indices[first : first + 2] = [Index.of(f"{indices[first]}_{indices[first + 1]}")]
        return replace(read, indices=tuple(indices))

    def merged_axes(stage: FlatStage, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        inner_of = {outer: inner for name, outer, inner in pairs if name == stage.name}
        return tuple(
            Axis(f"{axis.name}_{inner}", axis.extent * stage.lengths[inner])
            if (inner := inner_of.get(axis.name))
            else axis
            for axis in axes
            if axis.name not in inner_of.values()
        )

    inputs = []
    for tensor in graph.inputs:
        shape = list(tensor.shape)
        for first in reversed(range(len(shape))):
            if (tensor.name, first) in dimensions:
                shape[first : first + 2] = [shape[first] * shape[first + 1]]
        inputs.append(replace(tensor, shape=tuple(shape)))

    def merged_stage(stage: FlatStage) -> FlatStage:
        axes, reduced = merged_axes(stage, stage.axes), merged_axes(stage, stage.reduced)
        return replace(stage, axes=axes, reduced=reduced, body=map_reads(stage.body, merged_read))

    return replace(graph, inputs=tuple(inputs), stages=tuple(map(merged_stage, graph.stages)))
