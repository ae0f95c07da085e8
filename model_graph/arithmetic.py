"""Element-wise arithmetic on integers and booleans, and casts, with the meaning that C gives them.

A boolean is an int8 in a network, and is 0 or 1.
"""

import operator
from functools import partial

import numpy as np

from model_graph.nodes import UnsupportedError, Value
from model_graph.primitives import Primitives
from tensor_ir.expression import Expr
from tensor_ir.ops import integers
from tensor_ir.ops.formulas import Formula, function
from tensor_ir.ops.integers import differs, truth
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGER_RANGES, INTEGERS

# A program's numbers may pass through float32, which holds every whole number only up to this one.
EXACT_WHOLE_NUMBERS = 2**24


def kernel_dtype(dtype: str) -> str:
    """Gives the dtype that a kernel takes a model's tensor in. Booleans are int8, as GPUs need."""
    return "int8" if dtype == "bool" else dtype


def exact(net: Primitives, dtype: str, formula: Formula, *operands: Value) -> Value:
    """Applies a formula whose result always fits `dtype`. Floats take theirs from the operands."""
    if (dtype := kernel_dtype(dtype)) not in INTEGERS:
        return net.map(formula, *operands)
    # Without the cast, a choice between two whole numbers would be a float to whatever reads it.
    return net.map(lambda *x: function(dtype)(formula(*x)), *operands, dtype=dtype)


def wrapping(net: Primitives, dtype: str, formula: Formula, *operands: Value) -> Value:
    """Applies a formula that takes integers too, where it may overflow and then wraps around."""
    own = kernel_dtype(dtype)
    if own in INTEGERS and DTYPE_BYTES[own] < DTYPE_BYTES["int32"]:  # computed in int32
        return exact(net, dtype, lambda *x: integers.wrapped(formula(*x), own), *operands)
    return exact(net, dtype, formula, *operands)


def holds(net: Primitives, condition: Formula, *operands: Value) -> Value:
    """Gives the booleans that say where a condition holds."""
    return exact(net, "bool", lambda *x: truth(condition(*x)), *operands)


def cast(net: Primitives, x: Value, source: str, target: str) -> Value:
    """Converts between a model's dtypes. Floats are cut off to integers, and integers wrap around."""
    if source == target or (source, target) == ("bool", "int8"):
        return net.reshape(x, x.shape)
    if target not in DTYPE_BYTES:
        raise UnsupportedError(f"it gives {target}")
    if target == "bool":
        return holds(net, lambda x: differs(x, 0), x)
    if target == "float64":
        # A kernel computes in float64 only if it reads that, so this one is given a 1 to read.
        return net.map(operator.mul, x, net.table(np.ones((), np.float64)))
    if target not in INTEGERS:
        return net.map(function(target), x, dtype=target)
    return exact(net, target, partial(_as_integer, source, target), x)


def _as_integer(source: str, target: str, x: Expr) -> Expr:
    if source not in INTEGERS:
        return integers.truncated(x)
    (low, high), (least, greatest) = INTEGER_RANGES[source], INTEGER_RANGES[target]
    return x if least <= low and high <= greatest else integers.wrapped(x, target)
