"""Proves which numbers an expression of a graph can hold, for every input."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from tensor_ir.dtypes import computed_dtype
from tensor_ir.expression import DISPLACED, NIBBLE, Call, Const, Expr, Read
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tilewright_runtime.sizes import most
from tilewright_runtime.tensors import INTEGER_RANGES

HALVES = ("float16", "bfloat16")
_NARROW = (*HALVES, "int8")
_ZERO = "zero"  # in place of a dtype, for the one value that all of them hold
# These give one of their arguments, or for floats its negative.
_CHOOSING, _OF_SIGNS = ("where", "relu", "int32"), ("neg", "abs")


class Span(NamedTuple):
    """A span is the numbers from `low` to `high`. A float may also be NaN."""

    low: float
    high: float

    @staticmethod
    def of_dtype(dtype: str) -> Span:
        return Span(*INTEGER_RANGES.get(dtype, (-math.inf, math.inf)))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def is_within(self, other: Span) -> bool:
        return other.low <= self.low and self.high <= other.high

    def joined(self, other: Span) -> Span:
        return Span(min(self.low, other.low), max(self.high, other.high))


NIBBLES = Span(0, 15)


def span_of(graph: Graph, expr: Expr) -> Span:
    """Bounds an expression by interval arithmetic, through the stages that it reads."""
    return _Spans(graph, _tensor_spans(graph)).of(expr)


@functools.lru_cache(maxsize=64)
def _tensor_spans(graph: Graph) -> Mapping[str, Span]:
    spans = {name: Span.of_dtype(dtype) for name, dtype in graph.dtypes.items()}
    for stage in graph.stages:
        if not stage.dependences and graph.dtypes[stage.name] in INTEGER_RANGES:
            found = _reduced(stage, _Spans(graph, spans).of(stage.body))
            spans[stage.name] = found if found.is_within(spans[stage.name]) else spans[stage.name]
    return spans


def _reduced(stage: FlatStage, term: Span) -> Span:
    """Bounds a stage's elements, and all its partial results, from the bounds of one term."""
    if stage.reducer != "sum":
        return term
    count = math.prod(most(axis.extent) for axis in stage.reduced)
    return Span(count * term.low, count * term.high).joined(Span(0, 0))


class _Spans:
    """Bounds the nodes of one expression, each of them once."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Span]) -> None:
        self._graph, self._tensors = graph, tensors
        self._known: dict[int, Span] = {}

    def of(self, expr: Expr) -> Span:
        if isinstance(expr, Const):
            return Span(expr.value, expr.value)
        if isinstance(expr, Read):
            held = self._tensors[expr.tensor]
            return held.joined(Span(expr.fill, expr.fill)) if expr.border == "pad" else held
        if not isinstance(expr, Call):
            return Span.of_dtype(self._graph.dtype)
        if id(expr) not in self._known:
            dtype = computed_dtype(expr, self._graph.dtypes, self._graph.dtype)
            found, whole = self._of_call(expr, dtype in INTEGER_RANGES), Span.of_dtype(dtype)
            # Arithmetic that may overflow wraps around, and so can give anything.
            self._known[id(expr)] = found if found and found.is_within(whole) else whole
        return self._known[id(expr)]

    def _of_call(self, call: Call, is_integer: bool) -> Span | None:
        function, arguments = call.function, call.arguments
        if function == NIBBLE:
            return NIBBLES
        if function == "bool":
            return Span.of_dtype(function)
        if function == DISPLACED:
            return self.of(arguments[0])
        if function in INTEGER_RANGES:
            return self._of_cast(arguments[0], function)
        if function == "where":
            return self.of(arguments[1]).joined(self.of(arguments[2]))
        if function in ("maximum", "minimum", "relu"):
            pick = min if function == "minimum" else max
            other = Span(0, 0) if function == "relu" else self.of(arguments[1])
            return Span(*map(pick, self.of(arguments[0]), other))
        if not is_integer or function not in ("add", "sub", "mul", "neg", "abs"):
            return None
        a, b = self.of(arguments[0]), self.of(arguments[-1])
        products = [x * y for x in a for y in b]
        return {
            "add": Span(a.low + b.low, a.high + b.high),
            "sub": Span(a.low - b.high, a.high - b.low),
            "mul": Span(min(products), max(products)),
            "neg": Span(-a.high, -a.low),
            "abs": Span(0, a.magnitude),
        }[function]

    def _of_cast(self, argument: Expr, dtype: str) -> Span:
        """Bounds a cast to integers, which rounds, saturates, and turns NaN into 0."""
        (least, greatest), given = INTEGER_RANGES[dtype], self.of(argument)
        is_float = (
            computed_dtype(argument, self._graph.dtypes, self._graph.dtype) == self._graph.dtype
        )
        if is_float and not isinstance(argument, Const):
            given = given.joined(Span(0, 0))
        low, high = (min(max(end, least), greatest) for end in given)
        return Span(math.floor(low), math.ceil(high))


def exact_dtype(graph: Graph, expr: Expr) -> str:
    """Gives half precision or int8 if that holds an expression's every value, else the graph's float."""
    found = _narrow_dtype(expr, _exact_dtypes(graph))
    return found if found in _NARROW else graph.dtype


@functools.lru_cache(maxsize=64)
def _exact_dtypes(graph: Graph) -> Mapping[str, str]:
    """Gives such a dtype for each tensor. A stage that copies or casts may be stored wider than that."""
    exact = dict(graph.dtypes)
    for stage in graph.stages:
        if not (stage.reducer or stage.dependences or stage.name in graph.output_names):
            found = _narrow_dtype(stage.body, exact)
            exact[stage.name] = found if found in _NARROW else exact[stage.name]
    return exact


def _narrow_dtype(expr: Expr, tensors: Mapping[str, str]) -> str:
    """Gives the dtype that an expression's values are known to have, or "" if there is none."""
    if isinstance(expr, Read):
        return "" if expr.fill else tensors[expr.tensor]
    if not isinstance(expr, Call):
        return _ZERO if expr == Const(0.0) else ""
    if expr.function in _NARROW:
        return expr.function
    if expr.function not in _CHOOSING + _OF_SIGNS:
        return ""
    values = expr.arguments[1:] if expr.function == "where" else expr.arguments
    branches = {_narrow_dtype(value, tensors) for value in values} - {_ZERO} or {_ZERO}
    dtype = branches.pop() if len(branches) == 1 else ""
    changes_value = expr.function in _OF_SIGNS if dtype == "int8" else expr.function == "int32"
    return "" if changes_value and dtype != _ZERO else dtype
