"""Reduces what overlapping windows have in common only once.

    Y[y,x] = max over r:9, s:9 of X[y+r,x+s]   becomes   Y.rows[u,x] = max over s:9 of X[u,x+s]
                                                         Y[y,x] = max over r:9 of Y.rows[y+r,x]

    Y[t] = sum over k:400 of X[t+k]            becomes   Y.runs[u] = sum over k:20 of X[u+k]
                                                         Y[t] = sum over k:20 of Y.runs[t+20*k]

Unlike a running sum, this subtracts nothing, so a large term spoils no window that lacks it.
"""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import NamedTuple

from tensor_ir.expression import COMBINERS, Axis, Call, Expr, indices_of, substitute
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index

_MOST_WORK = 0.55  # of a stage's terms, that sharing may leave
_LEAST_POINTS = 1 << 15  # a smaller stage is not worth another pass


class _Slide(NamedTuple):
    """Two axes that a body has only as `stride * place + tap`."""

    place: Axis
    tap: Axis
    stride: int


def share_windows(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen reduction over a sliding window whose terms have no weights."""

    def replacement(stage: FlatStage) -> list[FlatStage]:
        taken = set(graph.stage)

        def named(suffix: str) -> str:
            taken.add(name := unused_id(f"{stage.name}.{suffix}", taken))
            return name

        return _shared(stage, named)

    return graph.with_replaced_stages(chosen, replacement)


def _shared(stage: FlatStage, named: Callable[[str], str]) -> list[FlatStage]:
    if stage.reducer not in COMBINERS or stage.points < _LEAST_POINTS or stage.inner_axes:
        return [stage]
    for slide in _slides(stage):
        if len(stage.reduced) > 1:
            stages = [part for own in _in_rows(stage, slide, named) for part in _shared(own, named)]
        else:
            stages = _in_runs(stage, slide, named)
        if sum(own.points for own in stages) <= _MOST_WORK * stage.points:
            return stages
    return [stage]


def _slides(stage: FlatStage) -> Iterator[_Slide]:
    indices = {index for node in stage.nodes for index in indices_of(node)}
    for tap in stage.reduced:
        moving = [index for index in indices if tap.name in index.variables()]
        for place in stage.axes if moving else ():
            stride, rest = divmod(moving[0].slope(place.name) or 0, moving[0].slope(tap.name) or 1)
            shifted = {place.name: Index.of(place.name) + 1, tap.name: Index.of(tap.name) - stride}
            if (
                0 < stride < tap.extent
                and not rest
                and all(i.substitute(shifted) == i for i in indices)
            ):
                yield _Slide(place, tap, stride)


def _along(stage: FlatStage, slide: _Slide, name: str, taps: int, start: Index) -> FlatStage:
    """Gives the stage over each position where one of so many taps lies, with its own tap at `start`."""
    place, tap, stride = slide
    line = Axis(place.name, stride * (place.extent - 1) + taps)
    body = substitute(stage.body, {place.name: Index(), tap.name: Index.of(place.name) + start})
    axes = tuple(line if axis == place else axis for axis in stage.axes)
    return FlatStage(name, axes, body, stage.reducer, stage.reduced)


def _in_rows(stage: FlatStage, slide: _Slide, named: Callable[[str], str]) -> list[FlatStage]:
    """Reduces over all other axes first, once for each position of this slide."""
    place, tap, stride = slide
    rows = _along(stage, slide, named("rows"), tap.extent, Index())
    rows = replace(rows, reduced=tuple(axis for axis in stage.reduced if axis != tap))
    row = substitute(rows.write, {place.name: Index.of(place.name, stride) + Index.of(tap.name)})
    return [rows, replace(stage, body=row, reduced=(tap,))]


def _in_runs(stage: FlatStage, slide: _Slide, named: Callable[[str], str]) -> list[FlatStage]:
    """Cuts a window into runs about as long as they are many, and a rest."""
    (place, tap, stride), root = slide, math.isqrt(slide.tap.extent)
    length = min(range(root, 2 * root), key=lambda n: n + sum(divmod(tap.extent, n)))
    count, left = divmod(tap.extent, length)
    if min(count, length) < 2:
        return [stage]
    runs = _along(stage, slide, named("runs"), length * (count - 1) + 1, Index.of(tap.name))
    runs = replace(runs, reduced=(Axis(tap.name, length),))
    at = Index.of(place.name, stride) + Index.of(tap.name, length)
    whole = replace(
        stage, body=substitute(runs.write, {place.name: at}), reduced=(Axis(tap.name, count),)
    )
    if not left:
        return [runs, whole]
    whole = replace(whole, name=named("most"))
    last = [substitute(stage.body, {tap.name: Index((), tap.extent - 1 - n)}) for n in range(left)]
    total: Expr = whole.write
    for term in last:
        total = Call(COMBINERS[str(stage.reducer)], (total, term))
    return [runs, whole, FlatStage(stage.name, stage.axes, total)]
