"""Computes only the lower triangle of a symmetric result, and mirrors it.

    C[i,j] = sum over k of X[i,k] * X[j,k]
    becomes   C.lower[i,j] = sum over k of X[i,k] * X[j,k]
              C[i,j] = where(j <= i, C.lower[i,j], C.lower[j,i])

The work is saved by the planner, which ends the loops of `.lower` at the diagonal: see
`tensor_ir.plan.triangles`.
"""

import itertools
from collections.abc import Hashable, Set
from dataclasses import replace

from tensor_ir.expression import Call, Const, Expr, IndexTest, count_of, substitute, variables
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index

_LEAST_SIDE = 96  # a smaller triangle is mostly its diagonal's tiles
_LEAST_TERMS = 32  # with fewer, mirroring an element costs as much as computing it
_MOST_NODES = 200  # of a body that is looked at


def mirror(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen reduction whose terms have the same bits when two of its axes swap."""
    return graph.with_replaced_stages(chosen, lambda stage: _mirrored(graph, stage))


def mirrored(lower: FlatStage, row: str, column: str) -> Expr:
    """Gives the element of a symmetric result, from a stage that has its lower triangle."""
    is_lower = IndexTest("le", Index.of(column) - Index.of(row))
    return Call("where", (is_lower, lower.write, _swapped(lower.write, row, column)))


def _mirrored(graph: Graph, stage: FlatStage) -> list[FlatStage]:
    if (
        not stage.reducer
        or count_of(stage.reduced) < _LEAST_TERMS
        or len(stage.nodes) > _MOST_NODES
    ):
        return []
    for row, column in itertools.combinations(stage.axes, 2):
        is_square = row.extent == column.extent >= _LEAST_SIDE and row.name in variables(stage.body)
        if is_square and _form(_swapped(stage.body, row.name, column.name)) == _form(stage.body):
            lower = replace(stage, name=unused_id(f"{stage.name}.lower", graph.stage))
            return [
                lower,
                FlatStage(stage.name, stage.axes, mirrored(lower, row.name, column.name)),
            ]
    return []


def _swapped(expr: Expr, row: str, column: str) -> Expr:
    return substitute(expr, {row: Index.of(column), column: Index.of(row)})


def _form(expr: Expr) -> Hashable:
    """Gives a value that is equal for expressions which differ only in orders that change no bit."""
    match expr:
        case Call("add" | "mul" as function, arguments):
            return function, frozenset(map(_form, arguments))
        case Call("abs", (Call("sub", sides),)):
            return "distance", frozenset(map(_form, sides))
        case Call("pow", (Call("sub", sides), Const(2))):
            return "squared distance", frozenset(map(_form, sides))
        case Call(function, arguments):
            return function, tuple(map(_form, arguments))
    return expr
