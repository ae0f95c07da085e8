"""Python's operators and the scalar functions of `math` and NumPy, with the meaning that Numba gives them."""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from tensor_ir.limits import INDEX_MAGNITUDE
from tensor_ir.loops.affine import Affine
from tensor_ir.loops.reductions import combined
from tensor_ir.loops.source import CASTS
from tensor_ir.loops.statements import NotAffineError
from tensor_ir.loops.values import (
    LIBRARY_FUNCTIONS,
    Apply,
    Index,
    Number,
    Value,
    applied,
    arithmetic_dtype,
    common_dtype,
    converted,
    fixed_number,
    is_float,
    where,
    whole,
)

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_MOST_MULTIPLIED_EXPONENT = 8  # beyond this, a power would repeat its base too often
_FOLDED: dict[str, Callable[..., float]] = {
    "add": float.__add__, "sub": float.__sub__, "mul": float.__mul__, "div": float.__truediv__,
    "neg": float.__neg__, "sqrt": math.sqrt, "log2": math.log2, "pow": math.pow,
    "floor": lambda x: float(math.floor(x)), "round": lambda x: float(round(x)),
}  # fmt: skip
_OTHER_NAMES = {"absolute": "abs", "power": "pow", "rint": "round"}


def number(value: float) -> Value:
    """Gives a Python number as a value."""
    if isinstance(value, bool):
        return Number(value, "bool")
    if isinstance(value, float):
        return Number(value, "float64")
    if not -(2**63) <= value < 2**63:
        raise NotAffineError("a whole number does not fit in 64 bits")
    return whole(value) if abs(value) <= INDEX_MAGNITUDE else Number(value, "int64")


def binary(operator: ast.operator, left: Value, right: Value) -> Value:
    """Applies a binary operator. The result is an `Index` wherever it can be."""
    if (index := _affine(operator, left, right)) is not None:
        return Index(index)
    kind, dtype, by = type(operator), arithmetic_dtype(left, right), fixed_number(right)
    if kind in _ARITHMETIC:
        return applied(_ARITHMETIC[kind], left, right)
    if kind is ast.Div:
        return applied("div", left, right, dtype=_float_dtype(left, right))
    if kind is ast.Pow:
        return _power(left, right)
    if dtype == "int64":
        if kind in (ast.BitAnd, ast.BitOr, ast.BitXor):
            return _bitwise(kind, left, right)
        if kind in (ast.LShift, ast.RShift) and by is not None and 0 <= by < 64:
            return applied("shl" if kind is ast.LShift else "shr", left, right)
        if kind in (ast.FloorDiv, ast.Mod) and by is not None and by > 0:
            quotient = applied("floordiv", left, right)
            product = applied("mul", quotient, right)
            return quotient if kind is ast.FloorDiv else applied("sub", left, product)
    symbol = ast.unparse(ast.BinOp(ast.Name(""), operator, ast.Name(""))).strip()
    raise NotAffineError(
        f"{symbol} is only supported between a whole number and a positive constant"
    )


def _affine(operator: ast.operator, left: Value, right: Value) -> Affine | None:
    """Gives the result if it is affine, and too small to overflow."""
    if not (isinstance(left, Index) and isinstance(right, Index)):
        return None
    first, second = fixed_number(left), fixed_number(right)
    match operator:
        case ast.Add():
            result = left.affine + right.affine
        case ast.Sub():
            result = left.affine - right.affine
        case ast.Mult() if second is not None:
            result = left.affine * second
        case ast.Mult() if first is not None:
            result = right.affine * first
        case ast.FloorDiv() if second:
            result = left.affine // second
        case ast.Mod() if second:
            result = left.affine % second
        case ast.Pow() if first is not None and second is not None and 0 <= second < 64:
            result = whole(first**second).affine
        case ast.LShift() if second is not None and 0 <= second < 64:
            result = left.affine * 2**second
        case ast.RShift() if second is not None and 0 <= second < 64:
            result = left.affine // 2**second
        case _:
            return None
    numbers = [result.constant, *(coefficient for _, coefficient in result.terms)]
    return result if max(map(abs, numbers)) <= INDEX_MAGNITUDE else None


def _bitwise(kind: type[ast.operator], left: Value, right: Value) -> Value:
    dtype = "bool" if left.dtype == right.dtype == "bool" else "int64"
    both, either = (applied(function, left, right, dtype=dtype) for function in ("and", "or"))
    if kind is ast.BitXor:
        return converted(applied("sub", either, both), dtype)
    return both if kind is ast.BitAnd else either


def _power(base: Value, exponent: Value) -> Value:
    """Gives a power. A small whole exponent becomes repeated squaring, in the order that Numba uses."""
    count = fixed_number(exponent)
    if (
        count is None
        or abs(count) > _MOST_MULTIPLIED_EXPONENT
        or (count < 0 and not is_float(base.dtype))
    ):
        if not is_float(arithmetic_dtype(base, exponent)):
            raise NotAffineError("a whole number is raised to a power that is not a small constant")
        return applied("pow", base, exponent)
    square, factors = converted(base, arithmetic_dtype(base)), []
    for bit in range(abs(count).bit_length()):
        square = applied("mul", square, square) if bit else square
        factors += [square] * (abs(count) >> bit & 1)
    one = Number(1, square.dtype)
    product = functools.reduce(functools.partial(applied, "mul"), factors or [one])
    return applied("div", one, product) if count < 0 else product


def unary(operator: ast.unaryop, operand: Value) -> Value:
    if isinstance(operator, ast.Not):
        return applied("not", operand, dtype="bool")
    if isinstance(operator, ast.UAdd):
        return converted(operand, arithmetic_dtype(operand))
    if isinstance(operator, ast.Invert):
        if operand.dtype == "bool" or is_float(operand.dtype):
            raise NotAffineError("~ is only supported on whole numbers")
        return binary(ast.Sub(), whole(-1), operand)
    return Index(-operand.affine) if isinstance(operand, Index) else applied("neg", operand)


def called(full_name: str, operands: Sequence[Value]) -> Value:
    """Applies one of the functions that a normal form may call."""
    module, _, name = full_name.rpartition(".")
    name = _OTHER_NAMES.get(name, name.replace("arc", "a"))
    match name, operands:
        case _, [operand] if full_name in CASTS:
            return _cast(operand, CASTS[full_name])
        case "min" | "max", [_, _, *_]:
            return _extreme(name, operands)
        case "minimum" | "maximum", [first, second]:  # unlike Python's, these let any NaN through
            return where(applied("ne", second, second), second, _extreme(name[:3], [first, second]))
        case "pow", [base, exponent] if module != "math":
            return _power(base, exponent)
        case "square", [operand]:
            return _power(operand, whole(2))
        case "abs", [Index(affine)]:
            return Index(Affine.extreme("max", [affine, -affine]))
        case "abs", [operand]:
            return applied("abs", operand)
        case "floor" | "ceil" | "round", [operand]:
            rounded = _rounded(name, converted(operand, _float_dtype(operand)))
            return rounded if module == "numpy" else _cast(rounded, "int64")
        case "isnan" | "isinf" | "isfinite", [operand]:
            size = applied("abs", operand, dtype=_float_dtype(operand))
            limit = size if name == "isnan" else Number(math.inf, size.dtype)
            return applied({"isnan": "ne", "isinf": "eq", "isfinite": "lt"}[name], size, limit)
    counts = LIBRARY_FUNCTIONS | {"sqrt": 1, "fabs": 1, "copysign": 2}
    if counts.get(name) != len(operands):
        raise NotAffineError(f"{full_name} is not supported with {len(operands)} argument(s) here")
    return applied(name.replace("fabs", "abs"), *operands, dtype=_float_dtype(*operands))


def _cast(operand: Value, dtype: str) -> Value:
    """Converts a value. A size such as `int(math.sqrt(n))` is worked out, so that it can be a bound."""
    with suppress(KeyError, ArithmeticError, ValueError):
        if dtype == "int64" and operand.dtype == "float64":
            return number(int(_constant(operand)))
    return converted(operand, dtype)


def _constant(value: Value) -> float:
    """Gives a float64 that follows from constants alone, or raises KeyError."""
    if isinstance(value, Number):
        return float(value.value)
    if not isinstance(value, Apply) or value.dtype != "float64":
        raise KeyError(value)
    return _FOLDED[value.function](*map(_constant, value.operands))


def _float_dtype(*operands: Value) -> str:
    return "float32" if arithmetic_dtype(*operands) == "float32" else "float64"


def _rounded(name: str, operand: Value) -> Value:
    if name == "ceil":
        return applied("neg", applied("floor", applied("neg", operand)))
    return applied(name, operand)


def _extreme(name: str, operands: Sequence[Value]) -> Value:
    indices = [operand.affine for operand in operands if isinstance(operand, Index)]
    if len(indices) == len(operands):
        return Index(Affine.extreme(name, indices))
    dtype = functools.reduce(common_dtype, (operand.dtype for operand in operands))
    alike = (converted(operand, dtype) for operand in operands)
    return functools.reduce(functools.partial(combined, name), alike)
