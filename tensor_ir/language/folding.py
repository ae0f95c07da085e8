"""Works out arithmetic on constants, so that `x / sqrt(4)` and `x / 2` are the same program.

Keys depend on which functions are folded, so the list must not change.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensor_ir.expression import Call, Const, Expr

_FOLDED: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "neg": np.negative, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
}  # fmt: skip


def folded_call(function: str, arguments: tuple[Expr, ...]) -> Expr:
    """Gives the call, or its value if that can be folded. The value may be NaN."""
    constants = [argument.value for argument in arguments if isinstance(argument, Const)]
    if function not in _FOLDED or len(constants) < len(arguments):
        return Call(function, arguments)
    with np.errstate(all="ignore"):
        return Const(canonical_number(_FOLDED[function](*constants)))


def canonical_number(value: float) -> float:
    """Gives the number as a float, and -0.0 as 0.0."""
    return float(value) + 0.0


def is_finite_constant(expr: Expr) -> bool:
    return isinstance(expr, Const) and math.isfinite(expr.value)
