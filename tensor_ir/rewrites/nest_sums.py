"""Puts a sum over one block inside the register tile of the sum over all blocks.

    P[j,b] = sum over k:32 of X[b,k] * Q[j,b,k]
    Y[j] = sum over b of S[j,b] * P[j,b]

    becomes   Y[j] = sum over b of S[j,b] * inner_sum(X[b,k] * Q[j,b,k]),   with k as an inner axis

A tile then has two sets of accumulators, and a block's scale is applied once and not to each term.
"""

import math
from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import INNER_SUM, Axis, Call, Read, map_reads, substitute
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index
from tensor_ir.rewrites.words import opened
from tilewright_runtime.sizes import is_ranged

_LEAST_TERMS, _MOST_TERMS = 2, 1024  # of a block


def nest_sums(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen sum whose terms are themselves short sums."""
    for name in [name for name in graph.stage if name in chosen]:
        stage = graph.stage.get(name)
        if not stage or stage.reducer != "sum" or stage.inner_axes or stage.region:
            continue
        if name not in graph.constants and (nested := _merged(graph, stage)):
            graph = graph.with_stages(graph.stage | {name: nested})
    return graph


def _is_block(axes: tuple[Axis, ...]) -> bool:
    terms = math.prod(axis.extent for axis in axes)
    return not is_ranged([terms]) and _LEAST_TERMS <= terms <= _MOST_TERMS


def _merged(graph: Graph, stage: FlatStage) -> FlatStage | None:
    """Takes in the sum of which each term uses one element, if nothing else needs that sum."""

    def is_private(producer: FlatStage) -> bool:
        uses = sum(read.tensor == producer.name for other in graph.stages for read in other.reads)
        sizes = [math.prod(axis.extent for axis in axes) for axes in (producer.axes, own_axes)]
        return uses == 1 and sizes[0] == sizes[1] and producer.name not in graph.output_names

    own_axes = stage.axes + stage.reduced
    outer = replace(stage, body=opened(graph, stage.body, is_private))
    for read in outer.reads:
        inner = graph.stage.get(read.tensor)
        if not inner or inner.reducer != "sum" or inner.inner_axes or inner.name in graph.constants:
            continue
        if is_private(inner) and _is_block(inner.reduced) and not read.border:
            return _with_inner(outer, read, inner)
    return None


def _with_inner(outer: FlatStage, read: Read, inner: FlatStage) -> FlatStage:
    places = {axis.name: index for axis, index in zip(inner.axes, read.indices, strict=True)}
    axes: list[Axis] = []
    for axis in inner.reduced:
        taken = [*outer.extents, *(other.name for other in axes)]
        axes.append(Axis(unused_id(axis.name, taken), axis.extent))
        places[axis.name] = Index.of(axes[-1].name)
    total = Call(INNER_SUM, (substitute(inner.body, places),))
    body = map_reads(outer.body, lambda other: total if other == read else other)
    names = tuple(axis.name for axis in axes)
    return replace(outer, body=body, reduced=(*outer.reduced, *axes), inner_axes=names).simplified()
