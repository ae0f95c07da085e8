"""Takes a sum over several axes one part at a time, where some factors do not depend on a part.

Y[i,l] = sum over j,k of A[i,j] * B[j,k] * C[k,l]
becomes   Y.factor[j,l] = sum over k of B[j,k] * C[k,l]
          Y[i,l] = sum over j of A[i,j] * Y.factor[j,l]
"""

import functools
import math
import operator
from collections.abc import Iterable, Set
from dataclasses import replace
from typing import NamedTuple

from tensor_ir.dtypes import computed_dtype
from tensor_ir.expression import Axis, Call, Expr, count_of, variables
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id

_MOST_WORK = 0.7  # of the stage's multiplications, that a split may leave
_MOST_GROWTH = 4  # a partial sum has at most so many times the elements of the largest tensor
_MOST_FACTORS = 16


class _Split(NamedTuple):
    """A partial sum, and the stage that is left. `work` counts the multiplications of both."""

    work: int
    inner: FlatStage
    outer: FlatStage


def factor_sums(graph: Graph, chosen: Set[str]) -> Graph:
    """Splits each chosen sum of floats for as long as that saves work, the cheapest split first."""
    if not graph.may_round:
        return graph
    return graph.with_replaced_stages(chosen, lambda stage: _factored(graph, stage))


def factors_of(expr: Expr) -> list[Expr]:
    """Gives the factors of a product, from left to right. Anything else is its own only factor."""
    found, pending = list[Expr](), [expr]
    while pending and len(found) <= _MOST_FACTORS:
        match pending.pop():
            case Call("mul", arguments):
                pending += reversed(arguments)
            case factor:
                found.append(factor)
    return [expr] if pending else found


def _factored(graph: Graph, stage: FlatStage) -> list[FlatStage]:
    if stage.reducer != "sum" or len(stage.reduced) < 2:
        return []
    if any(
        computed_dtype(f, graph.dtypes, graph.dtype) != graph.dtype for f in factors_of(stage.body)
    ):
        return []
    most_elements = _MOST_GROWTH * max(map(math.prod, graph.shapes.values()))
    stages: list[FlatStage] = []
    while len(stage.reduced) > 1:
        name = unused_id(f"{stage.name}.factor", {*graph.stage, *(s.name for s in stages)})
        splits = filter(None, (_split(stage, axis, name) for axis in stage.reduced))
        small = (split for split in splits if count_of(split.inner.axes) <= most_elements)
        best = min(small, key=lambda split: split.work, default=None)
        if best is None or best.work > _MOST_WORK * _work(stage):
            break
        stages.append(best.inner)
        stage = best.outer
    return [*stages, stage]


def _split(stage: FlatStage, along: Axis, name: str) -> _Split | None:
    """Sums the factors that depend on one axis first, also over any other axis that only they have."""
    factors = factors_of(stage.body)
    inside = [factor for factor in factors if along.name in variables(factor)]
    outside = [factor for factor in factors if along.name not in variables(factor)]
    used, needed = _axes_of(inside), _axes_of(outside)
    summed = tuple(a for a in stage.reduced if a.name in used - needed)
    left = tuple(a for a in stage.reduced if a not in summed)
    if not (inside and outside and left):
        return None
    # The axes take the order of a factor that has them all, or else keep their own.
    kept = used - {axis.name for axis in summed}
    alike = [factor for factor in outside if kept <= set(variables(factor))]
    order = dict.fromkeys(name for factor in (*alike, *inside) for name in variables(factor))
    axes = tuple(Axis(name, stage.extents[name]) for name in order if name in kept)
    inner = FlatStage(name, axes, _product(inside), "sum", summed)
    outer = replace(stage, body=_product([*outside, inner.write]), reduced=left)
    return _Split(_work(inner) + _work(outer), inner, outer)


def _work(stage: FlatStage) -> int:
    return stage.points * max(len(factors_of(stage.body)) - 1, 1)


def _axes_of(factors: Iterable[Expr]) -> set[str]:
    return {name for factor in factors for name in variables(factor)}


def _product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, factors)
