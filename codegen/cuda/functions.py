"""Emits the language's functions for a GPU, in as few instructions as their bound of 4 ULP allows.

Most are CUDA's own, which use the special function units. The others are built here from those units.
"""

import math
from collections.abc import Sequence

from codegen.builder import Builder
from codegen.ir import Value
from codegen.lowering.functions import LARGEST_MULTIPLIED_EXPONENT, apply_function, polynomial
from tensor_ir.expression import Call
from tensor_ir.graph import Graph

_NATIVE = ("exp", "log", "tanh", "erf", "sin", "cos", "rsqrt")
_EXTREMES = {"maximum": "max", "minimum": "min"}

# Both polynomials are minimax fits of erf's relative error. The first is erf(x) / x in powers of x*x,
# up to the cut. The second is log2(erfc(x)) from there on, and falls to -inf, so x needs no clamp.
_ERF_CUT = 0.7
_ERF_NEAR = (1.1283791, -0.3761222, 0.11276998, -0.026474455, 0.0042817714)
_ERF_FAR = (-0.0010993257, -1.6223117, -0.92948455, -0.13828632, 0.024905028, -0.002140031)


def apply_on_gpu(b: Builder, function: str, arguments: Sequence[Value]) -> Value:
    """Emits a function of the language on a GPU."""
    x = arguments[0]
    is_float32 = x.type.scalar == "float32"
    if function == "erf" and is_float32:
        return _erf(b, x)
    if function in _NATIVE:
        return b.op(function, x)
    if function in _EXTREMES:
        return b.op(_EXTREMES[function], *arguments)
    if function == "relu":
        return b.op("max", x, 0)
    if function == "sigmoid":
        total = b.op("add", b.op("exp", b.op("neg", x)), 1.0)
        return b.op("quick_reciprocal", total) if is_float32 else b.op("div", 1.0, total)
    if function == "pow":
        exponent = getattr(arguments[-1], "value", 0.0)
        is_multiplied = (2 * exponent).is_integer() and abs(exponent) <= LARGEST_MULTIPLIED_EXPONENT
        if not is_multiplied:
            return b.op("pow", *arguments)
    return apply_function(b, function, arguments)


def may_use_quick_exp(graph: Graph) -> bool:
    """Tells whether every `exp` of a graph is of a float32 difference that may be rounded once more.

    `quick_exp` then adds about as much error as the subtraction has. The answer is one for the whole
    graph, so that a stage has the same bits whatever is inlined into it.
    """
    calls = (node for stage in graph.stages for node in stage.nodes if isinstance(node, Call))
    exponents = (call.arguments[0] for call in calls if call.function == "exp")
    are_differences = all(isinstance(x, Call) and x.function == "sub" for x in exponents)
    return graph.may_round and graph.dtype == "float32" and are_differences


def quick_exp(b: Builder, x: Value) -> Value:
    """Emits `exp(x)` as a power of two, in two instructions where `expf` takes eight.

    The exponent is rounded, so the result is within `2 + 1.25 * abs(x)` ULP.
    """
    return b.op("quick_exp2", b.op("mul", x, math.log2(math.e)))


def _erf(b: Builder, x: Value) -> Value:
    """Emits `erf(x)` in float32. It takes both polynomials, which is cheaper than choosing coefficients."""
    size = b.op("abs", x)
    near = b.op("mul", x, polynomial(b, b.op("mul", x, x), _ERF_NEAR))
    far = b.op("sub", 1.0, b.op("quick_exp2", polynomial(b, size, _ERF_FAR)))
    return b.op("select", b.op("lt", size, _ERF_CUT), near, b.op("copysign", far, x))
