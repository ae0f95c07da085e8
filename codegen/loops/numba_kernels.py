"""Compiles a normal form with Numba: the reference, and a candidate of every search."""

import ast
from typing import Any

# As with NumPy's own scalars, a division by zero gives inf or NaN and raises nothing.
OPTIONS: dict[str, dict[str, Any]] = {
    "serial": {"error_model": "numpy"},
    "parallel": {"error_model": "numpy", "parallel": True, "fastmath": True},
}


def standalone_source(source: str, clears_arrays: bool = False) -> str:
    """Gives a module that defines a normal form as `loops`, since its own name might hide one that it calls.

    With `clears_arrays`, `numpy.empty` gives zeros, so that results can be compared whole.
    """
    module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            node.name = "loops"
        elif clears_arrays and isinstance(node, ast.Attribute):
            node.attr = node.attr.replace("empty", "zeros")
    return f"import math, numba, numpy\n{ast.unparse(module)}\n"


def numba_kernel(source: str, kind: str, clears_arrays: bool = False) -> Any:
    """Gives Numba's dispatcher for a normal form, which holds only arithmetic on its arguments."""
    names: dict[str, Any] = {"__name__": __name__}
    exec(standalone_source(source, clears_arrays), names)
    return names["numba"].njit(names["loops"], **OPTIONS[kind])
