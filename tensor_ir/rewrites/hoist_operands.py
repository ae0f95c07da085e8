"""Makes a stage of each operand that a sum of products would compute again and again.

    C[i,j] = sum over k of (X[k,i] - m[i]) * (X[k,j] - m[j])
    becomes   C.operand0[k,i] = X[k,i] - m[i]
              C[i,j] = sum over k of C.operand0[k,i] * C.operand0[k,j]

What is left is a plain product. An operand that is inlined again is computed into its panel.
"""

import math
from collections.abc import Set
from dataclasses import replace

from tensor_ir.dtypes import computed_dtype
from tensor_ir.expression import Axis, Call, Expr, Read, read_at, substitute, variables
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index

_LEAST_REUSE = 16  # of each element of an operand


def hoist_operands(graph: Graph, chosen: Set[str]) -> Graph:
    """Gives the computed factors of each chosen sum of floats stages of their own."""
    return graph.with_replaced_stages(chosen, lambda stage: _hoisted(graph, stage))


def _hoisted(graph: Graph, stage: FlatStage) -> list[FlatStage]:
    body = stage.body
    if not (stage.reducer == "sum" and isinstance(body, Call) and body.function == "mul"):
        return []
    most_elements = max(map(math.prod, graph.shapes.values()))
    operands: dict[object, FlatStage] = {}  # by what they compute, whatever their axes are called

    def operand(factor: Expr) -> Expr:
        axes = tuple(Axis(name, stage.extents[name]) for name in variables(factor))
        elements = math.prod(axis.extent for axis in axes)
        if not isinstance(factor, Call) or not axes:
            return factor
        if elements > min(stage.points / _LEAST_REUSE, most_elements):
            return factor
        if computed_dtype(factor, graph.dtypes, graph.dtype) != graph.dtype:
            return factor
        numbered = {axis.name: Index.of(str(number)) for number, axis in enumerate(axes)}
        meaning = substitute(factor, numbered), tuple(axis.extent for axis in axes)
        name = unused_id(f"{stage.name}.operand{len(operands)}", graph.stage)
        return read_at(operands.setdefault(meaning, FlatStage(name, axes, factor)).name, axes)

    factors = tuple(map(operand, body.arguments))
    if not all(isinstance(factor, Read) for factor in factors):
        return []
    return [*operands.values(), replace(stage, body=Call("mul", factors))]
