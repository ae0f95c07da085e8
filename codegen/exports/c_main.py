"""Writes the `main` of a C export, which checks the kernel and times it.

Its reference is the program in plain loops, before any rewrite, in double.
"""

import math
from collections.abc import Iterator

from codegen.exports.formulas import INFIX, Dialect, identifier, result_of
from codegen.exports.subject import Subject, filled
from tensor_ir.expression import CASTS
from tensor_ir.graph import FlatStage, Graph
from tensor_ir.plan.fusion import stage_formula
from tensor_ir.plan.nest import BasePlan
from tensor_ir.plan.planner import graph_for
from tilewright_runtime.tensors import DTYPE_BYTES

_NAN_FIRST = "({0} != {0} || {0} %s {1} ? {0} : {1})"
_C = Dialect(
    INFIX
    | {name: f"{name}({{0}})" for name in ("exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos")}
    | {dtype: f"narrowed({{0}}, {dtype.upper()})" for dtype in CASTS}
    | {
        "abs": "fabs({0})", "rsqrt": "1 / sqrt({0})", "sigmoid": "1 / (1 + exp(-{0}))",
        "relu": "({0} < 0 ? 0 : {0})", "maximum": _NAN_FIRST % ">", "minimum": _NAN_FIRST % "<",
        "pow": "pow({0}, {1})", "where": "({0} ? {1} : {2})", "and": "({0} && {1})", "or": "({0} || {1})",
        "not": "!{0}", "index": "(double)({0})", "integer": "({0})", "within": "(0 <= {0} && {0} < {1})",
        "index_div": "floored({0}, {1})", "index_mod": "({0} - floored({0}, {1}) * {1})",
        "index_clamp": "clamped({0}, {2})",
    },
    lambda value: repr(value).replace("inf", "INFINITY").replace("nan", "NAN"),
    "double {} = {};",
)  # fmt: skip
_STARTS = {"sum": "0", "max": "-INFINITY", "min": "INFINITY"}
_COMBINED = {"sum": "{0} + {1}", "max": _C.functions["maximum"], "min": _C.functions["minimum"]}


def main_text(subject: Subject[BasePlan]) -> str:
    """Fills in `main.c.txt` with the code that allocates, draws, computes and compares each tensor."""
    graph = graph_for(subject.workload.program, ())
    sizes = {name: math.prod(shape) for name, shape in graph.shapes.items()}
    setup = [
        f"double *{identifier(name)} = room({size}ull * sizeof(double));"
        for name, size in sizes.items()
    ]
    drawn, compared = [], []
    for name, tensor in subject.parameters.items():
        setup.append(f"void *{name} = room({sizes[tensor.name]}ull * {DTYPE_BYTES[tensor.dtype]});")
        arguments = f"{name}, {tensor.name}, {sizes[tensor.name]}ull, {tensor.dtype.upper()}"
        if name.startswith("in"):
            drawn.append(f"draw({arguments}, is_signed);")
        else:
            compared.append(f"is_right &= compare({arguments}, &finite);")
    computed = [line for stage in graph.stages for line in _loops(graph, stage)]
    return filled(
        "main.c.txt",
        prefix=subject.prefix,
        macro=subject.prefix.upper(),
        setup="\n  ".join(setup),
        drawn="\n    ".join(drawn),
        computed="\n    ".join(computed),
        compared="\n    ".join(compared),
        constants="".join(f"{name}, " for name in subject.packed_from),
        parameters=", ".join(subject.parameters),
    )


def _loops(graph: Graph, stage: FlatStage) -> Iterator[str]:
    """Yields the plain loops that compute one stage of the reference."""

    def load(tensor: str, indices: list[str]) -> str:
        shape = graph.shapes[tensor]
        offsets = (f"({index}) * {math.prod(shape[d + 1 :])}ll" for d, index in enumerate(indices))
        return f"{identifier(tensor)}[{' + '.join(offsets) or 0}]"

    def loops(names: list[str]) -> str:
        return (
            "".join(f"for (int64_t {a} = 0; {a} < {stage.extents[a]}; {a}++) " for a in names) + "{"
        )

    formula, own = stage_formula(graph, stage.name, frozenset()), [axis.name for axis in stage.axes]
    steps, result = _C.lines(formula, graph.shapes, load), result_of(formula)
    yield loops(own)
    if stage.reducer:
        yield f"  double total = {_STARTS[stage.reducer]};"
        yield f"  {loops([axis.name for axis in stage.reduced])}"
        yield from (
            f"    {line}"
            for line in (*steps, f"total = {_COMBINED[stage.reducer].format('total', result)};")
        )
        yield "  }"
    else:
        yield from (f"  {line}" for line in steps)
    yield f"  {load(stage.name, own)} = {'total' if stage.reducer else result};"
    yield "}"
