"""The rule for which arithmetic is done in integers, and the conversions that follow from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from tensor_ir.expression import (
    CASTS,
    COMPARISONS,
    Call,
    Const,
    Expr,
    IndexTest,
    IndexValue,
    Read,
    Reduce,
    count_of,
)
from tilewright_runtime.tensors import INTEGERS

# The functions that give an integer if their operands are integers.
_CLOSED = ("add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "where", "pow")
_Kind = Literal["integer", "float", "either"]  # whole constants and indices go along with either


def arithmetic_dtype(dtype: str, float_dtype: str) -> str:
    """Gives the dtype that an element of a tensor is computed in once it is read."""
    return "int32" if dtype in INTEGERS else float_dtype


def is_integer(expr: Expr, dtypes: Mapping[str, str]) -> bool:
    """Says whether an expression is computed in integers.

    It must have been through `with_conversions`, after which any one operand shows the type of all.
    """
    while isinstance(expr, Call | Reduce):
        if isinstance(expr, Reduce):
            expr = expr.body
        elif expr.function in CASTS:
            return expr.function in INTEGERS
        elif expr.function == "where":
            expr = expr.arguments[1]  # the first is its condition
        else:
            expr = expr.arguments[0]
    return isinstance(expr, Read) and dtypes.get(expr.tensor) in INTEGERS


def with_conversions(
    expr: Expr, dtypes: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]], float_dtype: str
) -> Expr:
    """Writes out every conversion, and each mean as a sum, so that operands agree in type.

    With Q of int8 and X of float32:

        Q[i] * 2 + X[i]   becomes   cast(Q[i] * cast(2, int32), float32) + X[i]
        mean[k:4](Q[k])   becomes   cast(sum[k:4](Q[k]), float32) / 4
    """

    def as_float(value: Expr, kind: _Kind) -> Expr:
        return Call(float_dtype, (value,)) if kind == "integer" else value

    def typed(node: Expr) -> tuple[Expr, _Kind]:
        match node:
            case Const(value):
                return node, "either" if _is_int32(value) else "float"
            case IndexValue() | IndexTest():
                return node, "either"
            case Read() if dtypes[node.tensor] not in INTEGERS:
                return node, "float"
            case Read() if _is_int32(node.fill):
                return node, "integer"
            case Read():
                return _filled(node, shapes[node.tensor], float_dtype), "float"
            case Reduce("mean", axes):
                total = as_float(*typed(replace(node, kind="sum")))
                return Call("div", (total, Const(float(count_of(axes))))), "float"
            case Reduce():
                body, kind = typed(node.body)
                return replace(node, body=body), "integer" if kind == "integer" else "float"
        function, parts = node.function, [typed(argument) for argument in node.arguments]
        if function in CASTS or function in ("and", "or", "not"):
            rebuilt = Call(function, tuple(part for part, _ in parts))
            return rebuilt, "integer" if function in INTEGERS else "float"
        numbers = _operand_positions(node)
        kinds = {parts[number][1] for number in numbers}
        last = node.arguments[-1]
        is_closed = function in COMPARISONS or function in _CLOSED
        if function == "pow" and isinstance(last, Const):
            is_closed = _is_int32(last.value) and last.value >= 0
        in_integers = is_closed and "integer" in kinds and "float" not in kinds
        arguments = [part for part, _ in parts]
        for number in numbers:
            if not in_integers:
                arguments[number] = as_float(*parts[number])
            elif parts[number][1] == "either":
                arguments[number] = Call("int32", (arguments[number],))
        return Call(function, tuple(arguments)), "integer" if in_integers else "float"

    return typed(expr)[0]


def _operand_positions(call: Call) -> range:
    """Gives the positions of the arguments that must agree in type: not a condition or an exponent."""
    if call.function == "where":
        return range(1, 3)
    return range(1 if call.function == "pow" else len(call.arguments))


def _is_int32(value: float) -> bool:
    return value.is_integer() and abs(value) < 2**31


def _filled(read: Read, shape: tuple[int, ...], float_dtype: str) -> Expr:
    """Writes a padded read of integers as floats, for a fill such as -inf that is no integer."""
    value: Expr = Call(float_dtype, (replace(read, fill=0.0),))
    for index, extent in zip(read.indices, shape, strict=True):
        inside = Call("and", (IndexTest("le", index * -1), IndexTest("lt", index - extent)))
        value = Call("where", (inside, value, Const(read.fill)))
    return value
