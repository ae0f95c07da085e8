"""Computes on 8-bit images in lanes of 16 bits where that is exact, so that a vector holds twice as many.

    Y[x] = (X[x] + 2 * X[x+1] + X[x+2]) / 4,   with X and Y of uint8,

needs no value above 1,022, if the quotient is rounded in integers. Sums and products may wrap around
on the way, as long as their result is proved to fit.
"""

import math
from collections.abc import Set
from dataclasses import replace

from tensor_ir.dtypes import computed_dtype, is_integer
from tensor_ir.expression import (
    DISPLACED,
    HALVED,
    QUOTIENT,
    WIDENED,
    Call,
    Const,
    Expr,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.instructions.values import Span, span_of
from tensor_ir.rewrites.words import opened, whole
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGERS

_DTYPES = ("int16", "uint16")
_WRAPPING = (
    "add",
    "sub",
    "mul",
    "neg",
)  # the low bits of their results need only those of their operands
_ORDERING = ("maximum", "minimum", "relu", "abs")


def narrow_lanes(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites the chosen stages of a program on bytes, unless some reduction needs more than 16 bits."""
    inputs = [tensor for tensor in graph.inputs if not tensor.constant and tensor.shape]
    if not inputs or any(DTYPE_BYTES[tensor.dtype] > 1 for tensor in inputs):
        return graph
    running = [stage for stage in graph.stages if stage.name not in graph.constants]
    if graph.lane_dtype != graph.dtype or any(stage.dependences for stage in running):
        return graph
    if not all(_stored_dtype(graph, stage) for stage in running if stage.reducer):
        return graph
    stages = {s.name: _narrowed_stage(graph, s) for s in running if s.name in chosen}
    if all(stage.body == graph.stage[name].body for name, stage in stages.items()):
        return graph
    return replace(graph.with_stages(graph.stage | stages), narrow_dtype=_DTYPES[0])


def _dtype_for(span: Span) -> str | None:
    return next((dtype for dtype in _DTYPES if span.is_within(Span.of_dtype(dtype))), None)


def _stored_dtype(graph: Graph, stage: FlatStage) -> str | None:
    """Gives the 16-bit dtype that holds a stage's elements, if it can be computed and kept in that."""
    if graph.dtypes[stage.name] != "int32" or stage.name in graph.output_names:
        return None
    dtype = _dtype_for(span_of(graph, stage.write))
    return dtype if stage.reducer in (None, "sum") or dtype == "int16" else None


def _narrowed_stage(graph: Graph, stage: FlatStage) -> FlatStage:
    dtype, body = _stored_dtype(graph, stage), stage.body
    if stage.reducer:
        return replace(stage, body=_halved(graph, body), stored_as=dtype)
    if graph.dtypes[stage.name] in INTEGERS and not is_integer(body, graph.dtypes):
        # It is rounded as it is stored, and the value before that may be a stage of its own.
        real = opened(graph, body, lambda other: graph.dtypes[other.name] == graph.dtype)
        body = _quotient(graph, real) or body
    return replace(
        stage, body=_narrowed(graph, body) if body is stage.body else body, stored_as=dtype
    )


def _narrowed(graph: Graph, expr: Expr) -> Expr:
    """Gives an equal expression, whose largest parts that fit are computed in 16 bits."""
    if not isinstance(expr, Call) or expr.function == DISPLACED:
        return expr
    if expr.function in INTEGERS and (quotient := _quotient(graph, expr.arguments[0])):
        return Call(expr.function, (quotient,))
    if _can_be_halved(graph, expr) and (dtype := _dtype_for(span_of(graph, expr))):
        return Call(WIDENED[dtype], (_halved(graph, expr),))
    return Call(expr.function, tuple([_narrowed(graph, part) for part in expr.arguments]))


def _can_be_halved(graph: Graph, call: Call) -> bool:
    if call.function not in (*_WRAPPING, *_ORDERING, "where") or not is_integer(call, graph.dtypes):
        return False
    spans = (span_of(graph, part) for part in (call, *call.arguments))
    is_int32 = computed_dtype(call, graph.dtypes, graph.dtype) == "int32"
    return is_int32 and (
        call.function not in _ORDERING or all(_dtype_for(s) == "int16" for s in spans)
    )


def _halved(graph: Graph, expr: Expr) -> Expr:
    """Gives the low 16 bits of an integer."""
    if not (isinstance(expr, Call) and _can_be_halved(graph, expr)):
        return Call(HALVED, (_narrowed(graph, expr),))
    condition = [_narrowed(graph, expr.arguments[0])] if expr.function == "where" else []
    values = [_halved(graph, part) for part in expr.arguments[len(condition) :]]
    return Call(expr.function, (*condition, *values))


def _quotient(graph: Graph, real: Expr) -> Expr | None:
    """Gives the integer nearest to a float, if that is `n / d` or its floor, for small whole numbers."""
    is_floored = isinstance(real, Call) and real.function == "floor"
    match real.arguments[0] if isinstance(real, Call) and is_floored else real:
        case Call("div", (Call(graph.dtype, (total,)), Const(divisor))):
            pass
        case Call("mul", (Call(graph.dtype, (total,)), Const(factor))) if (
            math.frexp(factor)[0] == 0.5
        ):
            divisor = 1 / factor
        case _:
            return None
    span = span_of(graph, total)
    fits = _dtype_for(Span(span.low, span.high + divisor / 2)) and span.low >= 0
    if not (
        is_integer(total, graph.dtypes) and divisor >= 1 and float(divisor).is_integer() and fits
    ):
        return None

    def half(number: float) -> Expr:
        return Call(HALVED, (whole(number),))

    raised = _halved(graph, total)
    if not is_floored:
        is_odd = Call("and", (Call(QUOTIENT, (raised, half(divisor))), half(1)))
        raised += half((divisor - 1) // 2) if divisor % 2 else half(divisor // 2 - 1) + is_odd
    return Call(WIDENED["uint16"], (Call(QUOTIENT, (raised, half(divisor))),))
