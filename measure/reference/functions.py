"""Defines what each function of the language means, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensor_ir.expression import CASTS, Call, Expr
from tilewright_runtime.tensors import INTEGER_RANGES, numpy_dtype

_MAX_FACTORS = 6  # a longer product is split only into its two operands


def _erf(x: Any) -> Any:
    from scipy.special import erf  # here, since importing it takes a tenth of a second

    return erf(x)


def cast(x: Any, dtype: str) -> Any:
    """Converts to a dtype as a kernel does.

    It rounds to nearest even, and to 16 bits by way of float32. To an integer it saturates, and NaN
    becomes 0. A boolean is true for all but zero.
    """
    x = np.asarray(x)
    if dtype == "bool":
        return x != 0
    if dtype in INTEGER_RANGES:
        least, most = INTEGER_RANGES[dtype]
        rounded = np.rint(np.nan_to_num(x.astype(np.float64)))
        too_large = rounded >= most  # float64 cannot hold the largest int64, so it is put back
        held = np.where(too_large, 0, np.maximum(rounded, least)).astype(dtype)
        return np.where(too_large, most, held)
    if dtype in ("float16", "bfloat16"):
        return x.astype(np.float32).astype(numpy_dtype(dtype))
    return x.astype(dtype, copy=False)


def _nibble(x: Any, number: Any) -> Any:
    whole, place = (np.asarray(np.nan_to_num(each)).astype(np.int64) for each in (x, number))
    return (whole // 16 ** (place % 8) % 16).astype(np.result_type(x, np.float32))


def _cast_and_back(dtype: str) -> Callable[[Any], Any]:
    return lambda x: cast(x, dtype).astype(np.result_type(x, np.float32))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "neg": np.negative, "abs": np.abs, "floor": np.floor, "sqrt": np.sqrt, "exp": np.exp,
    "log": np.log, "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "erf": _erf, "nibble": _nibble,
    "maximum": np.maximum, "minimum": np.minimum, "where": np.where,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip
FUNCTIONS |= {dtype: _cast_and_back(dtype) for dtype in CASTS}
EXTREMES: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum}
FIRST_PLACES: dict[str, Callable[..., Any]] = {"argmax": np.argmax, "argmin": np.argmin}


def factors(expr: Expr) -> list[Expr]:
    """Splits a product into its factors, so that its sum can go to BLAS without forming every term."""
    if isinstance(expr, Call) and expr.function == "mul":
        found = [factor for argument in expr.arguments for factor in factors(argument)]
        return found if len(found) <= _MAX_FACTORS else list(expr.arguments)
    return [expr]
