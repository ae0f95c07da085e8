"""Turns division by a value that many elements share into multiplication, where that is safe.

A plain `x * (1 / t)` rounds twice, so that `49 * (1 / 49)` falls short of 1, and `1 / t` overflows
for a subnormal `t`. It is therefore used only in two cases where neither can matter:

    x / 8                  becomes   x * 0.125, which is exact
    E[i,j] / total[i]      becomes   E[i,j] * (1 / total[i]), for the weights of a softmax

Any other constant is marked as a `Divisor`, which the code generator divides by without an error.
"""

import math
from collections.abc import Set
from dataclasses import replace

from tensor_ir.constants import Divisor
from tensor_ir.expression import (
    COMPARISONS,
    Call,
    Const,
    Expr,
    Read,
    substitute,
    transform,
    variables,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tilewright_runtime.tensors import INTEGERS

_MODERATE = 1e30  # a constant up to this size, and its reciprocal, are far from float32's limits


def reciprocals(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites the divisions of the chosen stages. It adds, drops and renames no stage or axis."""
    may_round = _may_round(graph)

    def change(node: Expr) -> Expr:
        if not _is_shared_division(node, may_round):
            return node
        assert isinstance(node, Call)
        dividend, divisor = node.arguments
        if isinstance(divisor, Const):
            if _is_power_of_two(divisor.value):
                return Call("mul", (dividend, Const(1 / divisor.value)))
            return Call("div", (dividend, Divisor(divisor.value)))
        if _is_softmax(graph, dividend, divisor):
            return Call("mul", (dividend, Call("div", (Const(1.0), divisor))))
        return node

    def rewritten(stage: FlatStage) -> list[FlatStage]:
        return [replace(stage, body=transform(stage.body, change))]

    return graph.with_replaced_stages(chosen, rewritten)


def has_shared_divisions(graph: Graph) -> bool:
    """Tells whether some stage divides by a value that many of its elements share.

    The schedules of such a graph list this rewrite even if it leaves every division alone.
    """
    may_round = _may_round(graph)
    return any(_is_shared_division(n, may_round) for stage in graph.stages for n in stage.nodes)


def _may_round(graph: Graph) -> bool:
    """Tells whether a quotient may be off by one ULP.

    It may not in a program that floors, compares or rounds to integers, which would turn that into
    a whole step.
    """
    calls = (node for stage in graph.stages for node in stage.nodes if isinstance(node, Call))
    has_steps = any(call.function in ("floor", *COMPARISONS, *INTEGERS) for call in calls)
    has_steps |= any(tensor.dtype in INTEGERS for tensor in graph.outputs)
    return graph.may_round and not has_steps


def _is_shared_division(node: Expr, may_round: bool) -> bool:
    """Tells whether a node divides by a moderate constant, or by a value with fewer axes."""
    match node:
        case Call("div", (_, Const(value))) if 1 / _MODERATE < abs(value) < _MODERATE:
            return may_round or _is_power_of_two(value)
        case Call("div", (dividend, divisor)):
            return may_round and set(variables(divisor)) < set(variables(dividend))
    return False


def _is_power_of_two(value: float) -> bool:
    return abs(math.frexp(value)[0]) == 0.5


def _is_softmax(graph: Graph, dividend: Expr, divisor: Expr) -> bool:
    """Tells whether this divides an exponential by a sum of `exp(x - max(x))`.

    That sum lies between 1 and its number of terms, so its reciprocal cannot overflow. A weight of
    0 or 1 still gives the exact quotient, and any other already carries the larger error of `exp`.
    """
    total, weight = _stage_read_by(graph, divisor), _definition(graph, dividend)
    if not (total and total.reducer == "sum"):
        return False
    match weight, _definition(graph, total.body):
        case Call("exp", _), Call("exp", (Call("sub", (score, Read() as maximum)),)):
            top = _stage_read_by(graph, maximum)
        case _:
            return False
    if not (top and top.reducer == "max"):
        return False
    if [axis.extent for axis in top.reduced] != [axis.extent for axis in total.reduced]:
        return False
    along = {axis.name for axis in total.reduced}
    places = (*maximum.indices, *(Index.of(axis.name) for axis in total.reduced))
    terms_of_top = substitute(top.body, dict(zip(top.extents, places, strict=True)))
    return terms_of_top == score and along.isdisjoint(maximum.variables())


def _stage_read_by(graph: Graph, expr: Expr) -> FlatStage | None:
    """Gives the stage that `expr` reads, if it is a read of a stage with no border."""
    return graph.stage.get(expr.tensor) if isinstance(expr, Read) and not expr.border else None


def _definition(graph: Graph, expr: Expr) -> Expr:
    """Gives the body of the element-wise stage that `expr` reads, at that place; else `expr` itself."""
    stage = _stage_read_by(graph, expr)
    if stage is None or stage.reducer or not isinstance(expr, Read):
        return expr
    return substitute(stage.body, dict(zip(stage.extents, expr.indices, strict=True)))
