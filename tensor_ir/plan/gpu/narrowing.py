"""Finds the narrow dtype that holds a formula's values exactly, so that tensor cores may take them."""

import functools
from collections.abc import Mapping

from tensor_ir.dtypes import arithmetic_dtype
from tensor_ir.expression import Const, Read
from tensor_ir.graph import Graph
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.fusion import stage_formula

HALVES = ("float16", "bfloat16")
_NARROW = (*HALVES, "int8")
_ZERO = "zero"  # in place of a dtype, for the one value that all of them hold
# These give one of their arguments, or for floats its negative.
_CHOOSING, _OF_SIGNS = ("where", "relu", "int32"), ("neg", "abs")


def exact_dtype(graph: Graph, formula: Formula) -> str:
    """Gives half precision or int8 if that holds the formula's every value, else its arithmetic's dtype."""
    return _exact_dtype(graph, formula, _exact_dtypes(graph))


@functools.lru_cache(maxsize=64)
def _exact_dtypes(graph: Graph) -> Mapping[str, str]:
    """Gives such a dtype for each tensor. A stage that copies or casts may be stored wider than that."""
    exact = dict(graph.dtypes)
    for stage in graph.stages:
        if not (stage.reducer or stage.dependences or stage.name in graph.output_names):
            found = _exact_dtype(graph, stage_formula(graph, stage.name, frozenset()), exact)
            exact[stage.name] = found if found in _NARROW else exact[stage.name]
    return exact


def _exact_dtype(graph: Graph, formula: Formula, tensors: Mapping[str, str]) -> str:
    kinds: list[str] = []
    for step in formula.steps:
        kind = graph.dtype
        if isinstance(step, Read):
            kind = tensors[step.tensor]
            kind = arithmetic_dtype(kind, graph.dtype) if step.fill else kind
        elif step == Const(0.0):
            kind = _ZERO
        elif isinstance(step, Apply) and step.function in _NARROW:
            kind = step.function
        elif isinstance(step, Apply) and step.function in _CHOOSING + _OF_SIGNS:
            values = step.arguments[1:] if step.function == "where" else step.arguments
            branches = {kinds[n] for n in values} - {_ZERO} or {_ZERO}
            kind = branches.pop() if len(branches) == 1 else kind
            changes_value = (
                step.function in _OF_SIGNS if kind == "int8" else step.function == "int32"
            )
            kind = graph.dtype if changes_value and kind != _ZERO else kind
        kinds.append(kind)
    return kinds[-1] if kinds[-1] in _NARROW else graph.dtype
