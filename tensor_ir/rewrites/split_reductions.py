"""A long reduction with few results is cut into parts, which threads can share."""

import math
from collections.abc import Callable
from dataclasses import replace

from tensor_ir.expression import COMBINERS, Axis, Call, Expr, read_at, substitute
from tensor_ir.graph import FlatStage, Graph
from tensor_ir.index import Index

PARTS = 64  # whatever the thread count, so that a result does not depend on it
_MAX_RESULTS = 4096
_LEAST_POINTS = 1 << 15
_LINE_ELEMENTS = 16
_MAX_PARTIALS, _RESULTS_PER_TERM, _LEAST_PART = 1 << 21, 256, 16


def split_reductions(graph: Graph) -> Graph:
    """Unrolling the new axis also makes one thread read several distant streams.

    t = sum over i:1000 of X[i]   becomes   t.parts[p:64] = sum over i:15 of X[15*p + i]
                                            t.rest = sum over i:40 of X[960 + i]
                                            t = (sum over p of t.parts[p]) + t.rest
    """

    def is_worth(stage: FlatStage, length: int) -> bool:
        return math.prod(stage.shape) <= min(_MAX_RESULTS, length) and length >= 4 * PARTS

    return _split_where(graph, PARTS, is_worth)


def split_for_blocks(graph: Graph, parts: int) -> Graph:
    """Split-K. A GPU wants so many blocks that this pays with far more results than on a CPU."""

    def is_worth(stage: FlatStage, length: int) -> bool:
        results = math.prod(stage.shape)
        is_few = results <= _RESULTS_PER_TERM * length and results * parts <= _MAX_PARTIALS
        return is_few and length >= _LEAST_PART * parts

    return _split_where(graph, parts, is_worth)


def _split_where(graph: Graph, count: int, is_worth: Callable[[FlatStage, int], bool]) -> Graph:
    stages: list[FlatStage] = []
    for stage in graph.stages:
        axis = max(stage.reduced, key=lambda axis: axis.extent, default=None)
        if axis and stage.points >= _LEAST_POINTS and is_worth(stage, axis.extent):
            stages += _split(stage, axis, count)
        else:
            stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _split(stage: FlatStage, axis: Axis, count: int) -> list[FlatStage]:
    length = axis.extent // count
    length -= length % _LINE_ELEMENTS if length > 8 * _LINE_ELEMENTS else 0
    part = Axis(f"{axis.name}.part", count)

    def over(name: str, axes: tuple[Axis, ...], start: Index, terms: int) -> FlatStage:
        reduced = tuple(replace(a, extent=terms) if a == axis else a for a in stage.reduced)
        body = substitute(stage.body, {axis.name: start + Index.of(axis.name)})
        return FlatStage(f"{stage.name}.{name}", axes, body, stage.reducer, reduced)

    # The last axis is a row, which is padded to whole cache lines.
    row = stage.axes or (Axis("row", 1),)
    parts = replace(
        over("parts", (part, *row), Index.of(part.name, length), length), is_partial=True
    )
    element: Expr = substitute(read_at(parts.name, parts.axes), {"row": Index()})
    total = FlatStage(stage.name, stage.axes, element, stage.reducer, (part,))
    if length * count == axis.extent:
        return [parts, total]
    rest = over("rest", stage.axes, Index((), length * count), axis.extent - length * count)
    total = replace(total, name=f"{stage.name}.most")
    both = Call(
        COMBINERS[str(stage.reducer)],
        (read_at(total.name, stage.axes), read_at(rest.name, stage.axes)),
    )
    return [parts, rest, total, FlatStage(stage.name, stage.axes, both)]
