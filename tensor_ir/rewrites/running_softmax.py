"""Makes attention's maximum, weights, total and weighted sum one stage with a softmax reducer.

    top[i] = max[j](x)                              with x = where(j <= i, S[i,j] * c, -inf)
    total[i] = sum[j](exp(x - top[i]))
    O[i,d] = sum[j](exp(x - top[i]) * V[j,d]) / total[i]

becomes `O[i,d] = softmax[j](exp(where(j <= i, S[i,j], -inf) * c) * V[j,d])`. A kernel keeps each
row's maximum and total so far beside its accumulators, as FlashAttention does, so rows may have any
length. Masks and a constant scale move into the new stage, which can then skip what is masked.
"""

import math
from collections.abc import Set
from dataclasses import replace

import numpy as np

from tensor_ir.dtypes import is_integer
from tensor_ir.expression import Call, Const, Expr, IndexTest, Read, substitute, transform
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index
from tensor_ir.rewrites.weighted_sums import (
    ONE,
    WeightedSum,
    WeightedSums,
    factors_of,
    floored,
    is_row_maximum,
)
from tensor_ir.softmax import QUIET_SOFTMAX, SAFE_SOFTMAX, SOFTMAX, SoftmaxTerms
from tilewright_runtime.sizes import least

_LEAST_SCALE, _LARGEST_SCALE = 2.0**-20, 2.0**20  # a factor outside these stays in the scores


def running_softmax(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites the normalised, weighted sums of each chosen stage that is the maximum of a softmax."""
    if not graph.may_round:
        return graph
    for name in [name for name in graph.stage if name in chosen]:
        top = graph.stage.get(name)  # an earlier round may have dropped it
        # Over no scores at all, the sums would be 0 and the mean NaN.
        if top and is_row_maximum(graph, top) and least(top.reduced[0].extent) > 0:
            graph = _Rewriter(graph, top).rewritten()
    return graph


class _Rewriter:
    """Rewrites the sums that one maximum weights."""

    def __init__(self, graph: Graph, top: FlatStage) -> None:
        self._graph, self._top, self._stages = graph, top, dict(graph.stage)
        self._sums = WeightedSums(graph, top)
        # A floor under the maximum changes nothing only if no finite score lies below it.
        harmless = float(np.finfo(graph.dtype).min)
        self._found = {s.stage.name: s for s in self._sums if s.lowest <= harmless}

    def rewritten(self) -> Graph:
        for found in (own for own in self._found.values() if not own.stage.region):
            match found.inside:
                case [Read() as value] if found.extra and not is_integer(value, self._graph.dtypes):
                    self._normalise(found, value)
        is_changed = any(self._stages[stage.name] != stage for stage in self._graph.stages)
        return self._graph.with_stages(self._stages) if is_changed else self._graph

    def _normalise(self, found: WeightedSum, value: Read) -> None:
        """Replaces the quotient of a sum and its total, whether the sum or a reader divides."""
        stage = found.stage
        if divided := self._without_total(found, found.rows, found.outside):
            reducer, others = divided
            mean = self._mean(found, value, reducer).write
            self._stages[stage.name] = FlatStage(stage.name, stage.axes, _product(mean, others))
            return

        def change(node: Expr) -> Expr:
            match node:
                case Call("mul" | "div" as how, (Read(stage.name, indices, None), factor)):
                    at = dict(zip((axis.name for axis in stage.axes), indices, strict=True))
                    rows = tuple(row.substitute(at) for row in found.rows)
                    factors = factors_of(self._sums.written_out(factor), how)
                    if not found.outside and (divided := self._without_total(found, rows, factors)):
                        mean = self._mean(found, value, divided[0])
                        return _product(Read(mean.name, indices), divided[1])
            return node

        for reader in list(self._stages.values()):
            if any(read.tensor == stage.name for read in reader.reads):
                self._stages[reader.name] = replace(reader, body=transform(reader.body, change))

    def _without_total(
        self, found: WeightedSum, rows: tuple[Index, ...], factors: list[tuple[str, Expr]]
    ) -> tuple[str, list[tuple[str, Expr]]] | None:
        """Finds a division by the total of these rows. It gives the reducer, and the other factors."""
        for number, (how, factor) in enumerate(factors):
            read, floor = floored(factor)
            if how != "div" or not isinstance(read, Read) or read.border or not floor <= 1:
                continue
            total = self._found.get(read.tensor)
            if not total or total.inside or total.outside or total.extra or total.drops_nan:
                continue
            drops_early = found.drops_nan_early
            if total.drops_nan_early != drops_early or (drops_early and floor <= 0):
                continue
            at = dict(zip((axis.name for axis in total.stage.axes), read.indices, strict=True))
            if tuple(row.substitute(at) for row in total.rows) == rows:
                is_safe = floor > 0 and min(found.lowest, total.lowest) > -math.inf
                others = [f for f in factors[:number] + factors[number + 1 :] if f != ONE]
                if found.drops_nan:  # of the quotient alone, and not of any other factor
                    return None if others else (QUIET_SOFTMAX, [])
                if drops_early:
                    return QUIET_SOFTMAX, others
                return SAFE_SOFTMAX if is_safe else SOFTMAX, others
        return None

    def _mean(self, found: WeightedSum, value: Read, reducer: str) -> FlatStage:
        """Adds the stage that has the reducer, over the axes of the sum that it replaces."""
        top, stage = self._top, found.stage
        assert found.extra
        score, scale, masks = _peeled(self._graph, top.body)
        places = [Index.of(axis) for axis in top.extents]
        is_plain = isinstance(score, Read) and sorted(score.indices, key=str) == sorted(
            places, key=str
        )
        if not is_plain:
            name = unused_id(f"{top.name}.score", self._graph.stage)
            self._stages[name] = FlatStage(name, top.axes + top.reduced, score)
            score = self._stages[name].write
        assert isinstance(score, Read)
        own = dict(zip(top.extents, [*found.rows, Index.of(stage.reduced[0].name)], strict=True))
        own["column"] = Index.of(found.extra.name)
        body = substitute(SoftmaxTerms(score, value, scale, masks).body, own)
        name = unused_id(f"{stage.name}.{reducer}", self._graph.stage)
        self._stages[name] = FlatStage(name, stage.axes, body, reducer, stage.reduced)
        return self._stages[name]


def _product(first: Expr, factors: list[tuple[str, Expr]]) -> Expr:
    for how, factor in factors:
        first = Call(how, (first, factor))
    return first


def _peeled(graph: Graph, score: Expr) -> tuple[Expr, float, tuple[Index, ...]]:
    """Takes the masks and the constant scale off a score, and gives what is left with both."""
    scale, masks = 1.0, tuple[Index, ...]()
    while True:
        match _definition(graph, score):
            case Call("mul", (x, Const(c)) | (Const(c), x)) if _is_moderate(scale * c):
                score, scale = x, scale * c
            case Call("div", (x, Const(c))) if c and _is_moderate(scale / c):
                score, scale = x, scale / c
            case Call("where", (test, x, Const(c))) if c == -math.inf and _masks(test, True):
                score, masks = x, masks + _masks(test, True)
            case Call("where", (test, Const(c), x)) if c == -math.inf and _masks(test, False):
                score, masks = x, masks + _masks(test, False)
            case _:
                return score, scale, masks


def _definition(graph: Graph, expr: Expr) -> Expr:
    """Writes out a read of an element-wise stage, and leaves any other expression as it is."""
    while isinstance(expr, Read) and not expr.border and expr.tensor in graph.stage:
        source = graph.stage[expr.tensor]
        if source.reducer or source.dependences:
            break
        expr = substitute(source.body, dict(zip(source.extents, expr.indices, strict=True)))
    return expr


def _is_moderate(scale: float) -> bool:
    return _LEAST_SCALE <= scale <= _LARGEST_SCALE


def _masks(test: Expr, outcome: bool) -> tuple[Index, ...]:
    """Gives affine indices that are all at most 0 just where the test has this outcome, if it can."""
    match test:
        case IndexTest("le" | "lt" as comparison, index) if index.is_affine:
            at_most = index + 1 if comparison == "lt" else index
            return (at_most if outcome else at_most * -1 + 1,)
        case Call("not", (inner,)):
            return _masks(inner, not outcome)
        case Call(function, (left, right)) if function == ("and" if outcome else "or"):
            first, second = _masks(left, outcome), _masks(right, outcome)
            return first + second if first and second else ()
    return ()
