"""Finds the sums that are weighted by `exp(x - max x)`, as those of attention are.

Both rewrites of softmax start from these.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tensor_ir.dtypes import is_integer
from tensor_ir.expression import (
    Axis,
    Call,
    Const,
    Expr,
    Read,
    map_reads,
    reads,
    substitute,
    variables,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index

# Definitions are followed only while fewer stages than this depend on the maximum, since each one
# that is written out can multiply the size of the expression.
_MAX_DEPENDENT_STAGES = 24
ONE = ("mul", Const(1.0))  # the factor that a reciprocal leaves


class WeightedSum(NamedTuple):
    """A stage that has the form `outside * sum over j of exp(x - max x) * inside`."""

    stage: FlatStage
    rows: tuple[Index, ...]  # the axes of the stage that index the maximum
    inside: list[Expr]  # factors over the maximum's axes, with `extra` renamed to "column"
    outside: list[tuple[str, Expr]]  # factors that do not vary with j, each after "mul" or "div"
    extra: Axis | None  # an axis of the stage that the maximum lacks, like attention's d
    lowest: float  # the maximum is raised to at least this before it is subtracted
    drops_nan: bool  # whether a normalised weight that is NaN counts as 0
    drops_nan_early: bool  # whether `exp(x - max x)` itself does

    @property
    def is_unguarded(self) -> bool:
        """Whether the weights are just `exp(x - max x)`, even in a row that is wholly masked."""
        return self.lowest == -math.inf and not (self.drops_nan or self.drops_nan_early)


def is_row_maximum(graph: Graph, stage: FlatStage) -> bool:
    """Tells whether a stage takes the maximum of floats along one axis."""
    is_maximum = stage.reducer == "max" and len(stage.reduced) == 1
    return is_maximum and not is_integer(stage.body, graph.dtypes)


def factors_of(expr: Expr, how: str = "mul") -> list[tuple[str, Expr]]:
    """Splits a product or quotient into its factors, each with "mul" or "div" for how it enters."""
    if isinstance(expr, Call) and expr.function in ("mul", "div") and how == "mul":
        return factors_of(expr.arguments[0]) + factors_of(expr.arguments[1], expr.function)
    return [(how, expr)]


def floored(expr: Expr) -> tuple[Expr, float]:
    """Takes `maximum(x, constant)` apart. Any other expression has the floor -inf."""
    match expr:
        case Call("maximum", (x, Const(floor))):
            return x, floor
    return expr, -math.inf


def _unguarded(how: str, factor: Expr) -> list[tuple[str, Expr]]:
    """Gives the factors of a quotient p that stands in `where(p != p, 0, p)`, as exporters write it."""
    match factor:
        case Call("where", (Call("ne", (p, again)), Const(0.0), same)) if p == again == same:
            parts = [part for part in factors_of(p) if part != ONE]
            if how == "mul" and [entering for entering, _ in parts] == ["mul", "div"]:
                return parts
    return [(how, factor)]


def _bare_weight(how: str, factor: Expr) -> tuple[str, Expr]:
    """Gives an exponential e in place of `where(e != e, 0, e)`."""
    match factor:
        case Call("where", (Call("ne", (Call("exp", _) as e, again)), Const(0.0), same)):
            return how, e if e == again == same else factor
    return how, factor


class WeightedSums:
    """The sums of a graph that are weighted by `exp(x - top)`, where `top` is the maximum of x."""

    def __init__(self, graph: Graph, top: FlatStage) -> None:
        self._graph, self._top, self._dependents = graph, top, {top.name}
        for stage in graph.stages:
            if self._depends_on_top(stage.body):
                self._dependents.add(stage.name)

    def __iter__(self) -> Iterator[WeightedSum]:
        for stage in self._graph.stages:
            is_alike = [axis.extent for axis in stage.reduced] == [self._top.reduced[0].extent]
            is_candidate = stage.reducer == "sum" and is_alike and stage.name in self._dependents
            if is_candidate and (found := self._match(stage)):
                yield found

    def written_out(self, expr: Expr) -> Expr:
        """Writes out the reads of element-wise stages that depend on the maximum."""
        return map_reads(expr, self._expanded)

    def _expanded(self, read: Read) -> Expr:
        is_followed = len(self._dependents) < _MAX_DEPENDENT_STAGES and not read.border
        if read.tensor not in self._dependents or not is_followed:
            return read
        source = self._graph.stage[read.tensor]
        if source.reducer or source.dependences:
            return read
        at = dict(zip(source.extents, read.indices, strict=True))
        return self.written_out(substitute(source.body, at))

    def _depends_on_top(self, expr: Expr) -> bool:
        return any(read.tensor in self._dependents for read in reads(expr))

    def _match(self, stage: FlatStage) -> WeightedSum | None:
        """Takes a sum's factors apart, or gives None unless just one is a weight `exp(x - top)`.

        No other factor that varies along the sum may depend on the maximum, since a block is summed
        before that is known.
        """
        top, along = self._top, stage.reduced[0].name
        guarded = factors_of(self.written_out(stage.body))
        factors = [part for factor in guarded for part in _unguarded(*factor)]
        varying = [factor for factor in factors if along in variables(factor[1])]
        weights = [factor for factor in varying if self._depends_on_top(factor[1])]
        bare = [_bare_weight(*weight) for weight in weights]
        match bare:
            case [("mul", Call("exp", (Call("sub", (score, subtracted)),)))]:
                maximum, lowest = floored(subtracted)
            case _:
                return None
        if not isinstance(maximum, Read) or maximum.tensor != top.name or maximum.border:
            return None
        names = [index.variable or "" for index in maximum.indices]
        others = [axis for axis in stage.axes if axis.name not in names]
        if [stage.extents.get(name) for name in names] != list(top.shape) or len(others) > 1:
            return None
        if len(names) + len(others) != len(stage.axes):
            return None
        renamed = {
            old: Index.of(new) for old, new in zip([*names, along], top.extents, strict=True)
        }
        renamed |= {axis.name: Index.of("column") for axis in others}
        if substitute(score, renamed) != top.body:
            return None
        inside = [
            substitute(factor if how == "mul" else Call("div", (Const(1.0), factor)), renamed)
            for how, factor in varying
            if (how, factor) not in weights
        ]
        outside = [factor for factor in factors if factor not in varying]
        extra = others[0] if others else None
        return WeightedSum(
            stage,
            maximum.indices,
            inside,
            outside,
            extra,
            lowest,
            factors != guarded,
            bare != weights,
        )
