"""Copies what a window reads at a short stride into planes, where neighbours lie side by side.

    Y[x] = sum over s of X[2*x+s] * W[s]       becomes   Y.planes0[p:2,u] = X[2*u+p]
                                                         Y[x] = sum over s of Y.planes0[s%2,x+s//2] * W[s]

    Y[t] = sum over k of X[t+k,1] * W[k]       becomes   Y.planes0[p:2,u] = X[u,p]
                                                         Y[t] = sum over k of Y.planes0[1,t+k] * W[k]

The second is a part of complex numbers. Each element is then shuffled once, and not for each tap.
"""

import math
from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import Axis, Expr, Read, map_reads, read_at
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index
from tensor_ir.rounding import ceil_div

_MOST_PLANES = 4
_LEAST_USES = (
    2  # of each element; one that is used less is shuffled no more often than a copy would
)
_MOST_FILTERS = 4  # with more, vectors do better along the filters, which have no stride
_LEAST_PLACES = 8  # along the axis that vectors would then take


def deinterleave(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites the strided windows of each chosen reduction. Stages that read the same share a copy."""
    copies: dict[tuple[str, int], FlatStage] = {}  # by tensor and stride

    def replacement(stage: FlatStage) -> list[FlatStage]:
        known = len(copies)

        def from_planes(read: Read) -> Expr:
            if not (stride := _stride(graph, stage, read)):
                return read
            name = unused_id(f"{stage.name}.planes{len(copies)}", graph.stage)
            copy = copies.setdefault(
                (read.tensor, stride), _planes(graph, read.tensor, stride, name)
            )
            *outer, last = read.indices
            if stride == 1:
                return Read(copy.name, (*outer[:-1], last, outer[-1]))
            return Read(copy.name, (*outer, last % stride, last // stride))

        body = map_reads(stage.body, from_planes)
        return [*list(copies.values())[known:], replace(stage, body=body)]

    reductions = {name for name in chosen if graph.stage[name].reducer}
    return graph.with_replaced_stages(reductions, replacement)


def _stride(graph: Graph, stage: FlatStage, read: Read) -> int | None:
    """Gives a window's stride in its last dimension, or 1 if that is short and it slides in the one before.

    It gives None for a read that would not gain from planes.
    """
    is_float = graph.dtypes[read.tensor] == graph.dtype
    if read.border or read in stage.tables or read.tensor in graph.constants or not is_float:
        return None
    shape = graph.shapes[read.tensor]
    filters = math.prod(a.extent for a in stage.axes if a.name not in read.variables())
    uses = math.prod(stage.extents[a] for a in read.variables()) / math.prod(shape)
    if uses < _LEAST_USES or filters > _MOST_FILTERS or not all(i.is_affine for i in read.indices):
        return None
    for place in (axis.name for axis in stage.axes if axis.extent >= _LEAST_PLACES):
        *outer, last = (index.slope(place) or 0 for index in read.indices)
        if not any(outer) and 1 < last <= _MOST_PLANES:
            return last
        if outer[-1:] == [1] and not any([*outer[:-1], last]) and shape[-1] <= _MOST_PLANES:
            return 1
    return None


def _planes(graph: Graph, tensor: str, stride: int, name: str) -> FlatStage:
    """Gives the copy of a tensor with its planes apart. A last row that they overrun is padded."""
    *outer, last = (Axis(f"d{d}", extent) for d, extent in enumerate(graph.shapes[tensor]))
    element = read_at(tensor, (*outer, last))
    if stride == 1:
        return FlatStage(name, (*outer[:-1], last, outer[-1]), element)
    plane, along = Axis("plane", stride), Axis(last.name, ceil_div(last.extent, stride))
    indices = (*element.indices[:-1], Index.of(along.name, stride) + Index.of(plane.name))
    body = Read(tensor, indices, "pad" if last.extent % stride else None)
    return FlatStage(name, (*outer, plane, along), body)
