"""The rule for which arithmetic is done in integers, and the conversions that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tensor_ir.errors import WorkloadError
from tensor_ir.expression import (
    ARG_REDUCTIONS,
    CASTS,
    COMPARISONS,
    NIBBLE,
    WIDENED,
    WORD,
    Call,
    Const,
    Expr,
    Gather,
    IndexTest,
    IndexValue,
    Read,
    Reduce,
    count_of,
    float_number,
)
from tensor_ir.gathers import displaced_read
from tensor_ir.instructions.table import CPU_INSTRUCTIONS
from tilewright_runtime.tensors import INTEGERS

# The functions that give an integer if their operands are integers.
_CLOSED = ("add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "where", "pow")
# The kind of a value is the dtype of its arithmetic if that is in integers, or else one of these.
_FLOAT = "float"
_WHOLE = "whole"  # an index or a whole constant, which goes along with whatever it meets
_LARGE = "large"  # a whole constant that only int64 can hold


def arithmetic_dtype(dtype: str, float_dtype: str) -> str:
    """Gives the dtype that an element of a tensor is computed in once it is read."""
    if dtype not in INTEGERS:
        return float_dtype
    return "int64" if dtype == "int64" else "int32"


def computed_dtype(expr: Expr, dtypes: Mapping[str, str], float_dtype: str) -> str:
    """Gives the dtype that an expression is computed in: int32, int64 or `float_dtype`.

    It must have been through `with_conversions`, after which any one operand shows the type of all.
    """
    while isinstance(expr, Call | Reduce):
        if isinstance(expr, Reduce):
            if expr.kind in ARG_REDUCTIONS:
                return "int64"
            expr = expr.body
        elif expr.function in CASTS:
            return arithmetic_dtype(expr.function, float_dtype)
        elif expr.function in (WORD, *WIDENED.values()):
            return "int32"
        elif expr.function in CPU_INSTRUCTIONS:
            return arithmetic_dtype(CPU_INSTRUCTIONS[expr.function].accumulator, float_dtype)
        elif expr.function == "where":
            expr = expr.arguments[1]  # the first is its condition
        else:
            expr = expr.arguments[0]
    if not isinstance(expr, Read):
        return float_dtype
    return arithmetic_dtype(dtypes.get(expr.tensor, float_dtype), float_dtype)


def is_integer(expr: Expr, dtypes: Mapping[str, str]) -> bool:
    """Says whether an expression that has been through `with_conversions` is computed in integers."""
    return computed_dtype(expr, dtypes, _FLOAT) != _FLOAT


def with_conversions(
    expr: Expr, dtypes: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]], float_dtype: str
) -> Expr:
    """Writes out every conversion, and each mean as a sum, so that operands agree in type.

    With Q of int8 and X of float32:

        Q[i] * 2 + X[i]   becomes   cast(Q[i] * cast(2, int32), float32) + X[i]
        mean[k:4](Q[k])   becomes   cast(sum[k:4](Q[k]), float32) / 4

    A gather becomes a displaced read. It raises WorkloadError if an index of one is no integer.
    """

    def as_float(value: Expr, kind: str) -> Expr:
        return Call(float_dtype, (value,)) if kind in INTEGERS else value

    def displaced(gather: Gather) -> Expr:
        name, moves = gather.table.tensor, []
        for dimension, extent, value in gather.indices:
            index, kind = typed(value)
            if kind not in INTEGERS or (isinstance(value, Read) and dtypes[value.tensor] == "bool"):
                raise WorkloadError(
                    f"an index of {name} is a {'bool' if kind in INTEGERS else 'float'}; "
                    f"use a tensor of integers, or cast(..., int64)"
                )
            wide = index if kind == "int64" else Call("int64", (index,))
            moves.append((wide, extent, math.prod(shapes[name][dimension + 1 :])))
        return displaced_read(gather.table, moves)

    def typed(node: Expr) -> tuple[Expr, str]:
        match node:
            case Const(value):
                return node, _constant_kind(value)
            case IndexValue() | IndexTest():
                return node, _WHOLE
            case Read():
                kind = arithmetic_dtype(dtypes[node.tensor], _FLOAT)
                if _joint_kind({kind, _constant_kind(node.fill)}) == kind:
                    return node, kind
                return _filled(node, shapes[node.tensor], float_dtype), _FLOAT
            case Reduce("mean", axes):
                total = as_float(*typed(replace(node, kind="sum")))
                return Call("div", (total, float_number(count_of(axes)))), _FLOAT
            case Reduce():
                body, kind = typed(node.body)
                kind = "int64" if node.kind in ARG_REDUCTIONS else _joint_kind({kind})
                return replace(node, body=body), kind
        if gather := Gather.of(node):
            return displaced(gather), typed(gather.table)[1]
        function, parts = node.function, [typed(argument) for argument in node.arguments]
        arguments = [part for part, _ in parts]
        if function in CASTS or function in ("and", "or", "not"):
            return Call(function, tuple(arguments)), arithmetic_dtype(function, _FLOAT)
        if function == NIBBLE:
            return _typed_nibble(parts), "int32"
        numbers = _operand_positions(node)
        last = node.arguments[-1]
        is_closed = function in COMPARISONS or function in _CLOSED
        if function == "pow" and isinstance(last, Const):
            is_closed = _constant_kind(last.value) == _WHOLE and last.value >= 0
        joint = _joint_kind({parts[number][1] for number in numbers}) if is_closed else _FLOAT
        for number in numbers:
            if joint == _FLOAT:
                arguments[number] = as_float(*parts[number])
            elif parts[number][1] != joint:
                arguments[number] = Call(joint, (arguments[number],))
        return Call(function, tuple(arguments)), joint

    return typed(expr)[0]


def _typed_nibble(parts: list[tuple[Expr, str]]) -> Expr:
    """Gives a `nibble` of two int32, from its arguments and their kinds."""
    if wrong := [kind for _, kind in parts if kind not in ("int32", _WHOLE)]:
        given = "int64" if "int64" in wrong else "a float"
        raise WorkloadError(
            f"nibble takes integers of at most 32 bits, and is given {given}; "
            f"declare the packed weights as uint8"
        )
    return Call(NIBBLE, tuple(x if kind == "int32" else Call("int32", (x,)) for x, kind in parts))


def _joint_kind(kinds: set[str]) -> str:
    """Gives the kind in which an operation that keeps integers whole is done on operands of `kinds`."""
    if _FLOAT in kinds:
        return _FLOAT
    if "int64" in kinds:
        return "int64"
    return "int32" if "int32" in kinds and _LARGE not in kinds else _FLOAT


def _operand_positions(call: Call) -> range:
    """Gives the positions of the arguments that must agree in type: not a condition or an exponent."""
    if call.function == "where":
        return range(1, 3)
    return range(1 if call.function == "pow" else len(call.arguments))


def _constant_kind(value: float) -> str:
    """Gives a constant's kind. It is held as a float64, in which the largest int64 rounds up to 2**63."""
    if not value.is_integer() or abs(value) > 2**63:
        return _FLOAT
    return _WHOLE if abs(value) < 2**31 else _LARGE


def _filled(read: Read, shape: tuple[int, ...], float_dtype: str) -> Expr:
    """Writes a padded read of integers as floats, for a fill such as -inf that is no integer."""
    value: Expr = Call(float_dtype, (replace(read, fill=0.0),))
    for index, extent in zip(read.indices, shape, strict=True):
        inside = Call("and", (IndexTest("le", index * -1), IndexTest("lt", index - extent)))
        value = Call("where", (inside, value, Const(read.fill)))
    return value
