"""Cuts a long reduction with few results into parts, which threads can share.

    t = sum over i:1000 of X[i]   becomes   t.parts[p:64] = sum over i:15 of X[15*p + i]
                                            t.rest = sum over i:40 of X[960 + i]
                                            t.most = sum over p of t.parts[p]
                                            t = t.most + t.rest

Unrolling the new axis also makes one thread read several distant streams.
"""

import math
from collections.abc import Callable, Set
from dataclasses import replace

from tensor_ir.expression import COMBINERS, Axis, Call, Expr, substitute
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index

_LEAST_POINTS = 1 << 15  # a reduction with fewer terms in all is never split
_LINE_ELEMENTS = 16  # float32 values in a cache line
_LEAST_ALIGNED_PART = 8 * _LINE_ELEMENTS  # a longer part is cut down to whole lines

PARTS = 64  # on a CPU, whatever the thread count, so that a result does not depend on it
_CPU_MAX_RESULTS = 4096
_CPU_LEAST_PART = 4  # terms

_GPU_MAX_PARTIAL_RESULTS = 1 << 21
_GPU_RESULTS_PER_TERM = 256  # the most results for each term along the axis that is split
_GPU_LEAST_PART = 16  # terms


def split_reductions(graph: Graph, chosen: Set[str]) -> Graph:
    """Splits the chosen reductions in `PARTS`, where that may pay on a CPU."""

    def may_pay(results: int, length: int) -> bool:
        return results <= min(_CPU_MAX_RESULTS, length) and length >= _CPU_LEAST_PART * PARTS

    return _split_where(graph, chosen, PARTS, may_pay)


def split_for_blocks(graph: Graph, chosen: Set[str], parts: int) -> Graph:
    """Splits the chosen reductions in `parts`, where that may pay on a GPU. This is split-K.

    A GPU wants so many blocks that it pays with far more results than on a CPU.
    """

    def may_pay(results: int, length: int) -> bool:
        return (
            results <= _GPU_RESULTS_PER_TERM * length
            and results * parts <= _GPU_MAX_PARTIAL_RESULTS
            and length >= _GPU_LEAST_PART * parts
        )

    return _split_where(graph, chosen, parts, may_pay)


def _split_where(
    graph: Graph, chosen: Set[str], count: int, may_pay: Callable[[int, int], bool]
) -> Graph:
    """Splits each chosen stage's longest reduced axis, if `may_pay(results, its extent)`."""

    def replacement(stage: FlatStage) -> list[FlatStage] | None:
        axis = max(stage.reduced, key=lambda axis: axis.extent, default=None)
        if axis and stage.points >= _LEAST_POINTS and may_pay(math.prod(stage.shape), axis.extent):
            return _split(graph, stage, axis, count)
        return None

    return graph.with_replaced_stages(chosen, replacement)


def _split(graph: Graph, stage: FlatStage, axis: Axis, count: int) -> list[FlatStage]:
    """Gives the stages that reduce along `axis` in `count` equal parts, and over any rest."""
    length = axis.extent // count
    if length > _LEAST_ALIGNED_PART:
        length -= length % _LINE_ELEMENTS
    part = Axis(unused_id(f"{axis.name}.part", stage.extents), count)

    def named(suffix: str) -> str:
        return unused_id(f"{stage.name}.{suffix}", graph.stage)

    def reduction(suffix: str, axes: tuple[Axis, ...], start: Index, terms: int) -> FlatStage:
        reduced = tuple(replace(a, extent=terms) if a == axis else a for a in stage.reduced)
        body = substitute(stage.body, {axis.name: start + Index.of(axis.name)})
        return FlatStage(named(suffix), axes, body, stage.reducer, reduced)

    # The last axis is padded to whole cache lines, so a lone result gets an axis of its own.
    row = stage.axes or (Axis("row", 1),)
    parts = reduction("parts", (part, *row), Index.of(part.name, length), length)
    parts = replace(parts, is_partial=True)
    element: Expr = substitute(parts.write, {"row": Index()})
    total = FlatStage(stage.name, stage.axes, element, stage.reducer, (part,))
    if length * count == axis.extent:
        return [parts, total]
    rest = reduction("rest", stage.axes, Index((), length * count), axis.extent - length * count)
    most = replace(total, name=named("most"))
    both = Call(COMBINERS[str(stage.reducer)], (most.write, rest.write))
    return [parts, rest, most, FlatStage(stage.name, stage.axes, both)]
