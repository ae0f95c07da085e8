"""Writes the `main` of a C export, which checks the kernel and times it.

Its reference is the program in plain loops, before any rewrite, in double. A kernel with ranges is
checked and timed at its largest sizes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from codegen.exports.formulas import INFIX, Dialect, identifier, result_of
from codegen.exports.interface import ELEMENTS
from codegen.exports.subject import Subject, filled
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import stage_formula
from tensor_ir.plan.nest import BasePlan
from tensor_ir.plan.planner import graph_for
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGER_RANGES, Tensor

# The templates draw, narrow and compare these dtypes. The code for the others is written here.
_IN_TEMPLATE = ("float32", "float64", "float16", "bfloat16", "int8", "int32")
_SATURATED = "({0} != {0} ? 0 : fmin(fmax(rint({0}), %d.0), %d.0))"
_NAN_FIRST = "({0} != {0} || {0} %s {1} ? {0} : {1})"
_C = Dialect(
    INFIX
    | {name: f"{name}({{0}})" for name in ("exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos")}
    | {dtype: _SATURATED % ends for dtype, ends in INTEGER_RANGES.items()}
    | {dtype: f"narrowed({{0}}, {dtype.upper()})" for dtype in _IN_TEMPLATE}
    | {
        "abs": "fabs({0})", "rsqrt": "1 / sqrt({0})", "sigmoid": "1 / (1 + exp(-{0}))",
        "relu": "({0} < 0 ? 0 : {0})", "maximum": _NAN_FIRST % ">", "minimum": _NAN_FIRST % "<",
        "pow": "pow({0}, {1})", "where": "({0} ? {1} : {2})", "and": "({0} && {1})", "or": "({0} || {1})",
        "nibble": "((int32_t){0} >> 4 * ((int32_t){1} & 7) & 15)",
        "bool": "({0} != 0)", "displaced": "(&{0})[(int64_t){1}]",
        "position": "fmin(fmax({0} < 0 ? {0} + {1} : {0}, 0), {1} - 1)",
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
    program, point = subject.workload.program, subject.workload.program.sizing.largest
    graph = graph_for(replace(program.at(point), updates=()), ())
    updates = {subject.parameter_of[y]: subject.parameter_of[x] for y, x in program.updates}
    sizes = {name: math.prod(shape) for name, shape in graph.shapes.items()}
    setup = [
        f"double *{identifier(name)} = room({size}ull * sizeof(double));"
        for name, size in sizes.items()
    ]
    drawn, compared = [], []
    for name, tensor in subject.parameters.items():
        tensor = tensor.resized(point)
        memory = f"room({sizes[tensor.name]}ull * {DTYPE_BYTES[tensor.dtype]})"
        setup.append(f"void *{name} = {updates.get(name, memory)};")
        if name.startswith("in"):
            drawn.append(_drawn(name, tensor))
        else:
            compared += _compared(name, tensor)
    computed = [line for stage in graph.stages for line in _loops(graph, stage)]
    return filled("checking.c.txt") + filled(
        "main.c.txt",
        prefix=subject.prefix,
        macro=subject.prefix.upper(),
        setup="\n  ".join(setup),
        drawn="\n    ".join(drawn),
        computed="\n    ".join(computed),
        compared="\n    ".join(compared),
        constants="".join(f"{name}, " for name in subject.packed_from),
        parameters=", ".join([*subject.passed, *(str(point[dim]) for dim in subject.sizes)]),
    )


def _drawn(name: str, tensor: Tensor) -> str:
    """Gives the statement that fills the parameter `name`, and the reference's copy of it."""
    count = math.prod(tensor.shape)
    if tensor.dtype in _IN_TEMPLATE:
        return f"draw({name}, {tensor.name}, {count}ull, {tensor.dtype.upper()}, is_signed);"
    value = "rand() % 2" if tensor.dtype == "bool" else "1 + rand() % 4"
    if INTEGER_RANGES[tensor.dtype][0] < 0:
        value = f"(is_signed && rand() % 2 ? -1 : 1) * ({value})"
    element = ELEMENTS[tensor.dtype]
    stored = f"(({element} *){name})[n] = ({element})({value})"
    return f"for (size_t n = 0; n < {count}ull; n++) {tensor.name}[n] = (double)({stored});"


def _compared(name: str, tensor: Tensor) -> list[str]:
    """Gives the statements that compare the parameter `name` with the reference."""
    count, exact = math.prod(tensor.shape), tensor.name
    if tensor.dtype in _IN_TEMPLATE:
        return [
            f"is_right &= compare({name}, {exact}, {count}ull, {tensor.dtype.upper()}, &finite);"
        ]
    # The kernel may round a value near a tie the other way, so either neighbour is accepted there.
    narrowed = _C.functions[tensor.dtype].format
    above, below = narrowed(f"({exact}[n] * 1.0001)"), narrowed(f"({exact}[n] * 0.9999)")
    return [
        f"float *{exact}_found = room({count}ull * sizeof(float));",
        f"for (size_t n = 0; n < {count}ull; n++) {{",
        f"  double found = (double)(({ELEMENTS[tensor.dtype]} *){name})[n];",
        f"  {exact}_found[n] = (float)found;",
        f"  {exact}[n] = found == {above} || found == {below} ? found : {narrowed(f'{exact}[n]')};",
        "}",
        f"is_right &= compare({exact}_found, {exact}, {count}ull, FLOAT32, &finite);",
    ]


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
