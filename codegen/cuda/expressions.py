"""Spells the types, values and operations of the loop IR in CUDA C++."""

import math
import struct

from codegen import ir

SCALARS = {
    "bool": "bool", "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "float16": "tw::half", "float32": "float", "float64": "double",
}  # fmt: skip
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "shl": "<<", "shr": ">>",
    "and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_WRAPPING = ("add", "sub", "mul", "shl")
# A value must have the same bits wherever it is computed. NVRTC and nvcc would fuse `a * b + c` in some
# places only, but they never fuse intrinsics such as `__fmul_rn`, whatever their flags.
_UNFUSED = ("add", "sub", "mul")
_RENAMED = {"abs": "fabs", "round": "rint"}
_BITCASTS = {"float32": "__int_as_float", "int32": "__float_as_int"}


def c_type(kind: ir.Type) -> str:
    """Spells a value's type. Each kernel defines `index`, with 32 bits only if it has no int64 data."""
    scalar = "index" if kind.scalar == "int64" else SCALARS[kind.scalar]
    return scalar if kind.lanes == 1 else f"tw::vector<{scalar}, {kind.lanes}>"


def _float(value: float, scalar: str) -> str:
    """Spells a float constant, first rounded to its type."""
    if scalar == "float32":
        limit = float.fromhex("0x1.ffffffp127")  # from here on it rounds to infinity
        value = math.copysign(math.inf, value) if abs(value) >= limit else value
        (value,) = struct.unpack("f", struct.pack("f", value))
    if math.isfinite(value):
        return f"({value:.9e}f)" if scalar == "float32" else f"({value!r})"
    if math.isnan(value):
        special = "__int_as_float(0x7fc00000)"
    else:
        special = "-__int_as_float(0x7f800000)" if value < 0 else "__int_as_float(0x7f800000)"
    return f"{SCALARS[scalar]}({special})"


def c_value(value: ir.Value) -> str:
    """Spells a variable or a constant."""
    if isinstance(value, ir.Var):
        return value.name
    scalar, number = value.type.scalar, value.value
    assert not isinstance(number, tuple)
    if scalar == "float16":
        return f"tw::to_half({_float(float(number), 'float32')})"
    if value.type.is_float:
        return _float(float(number), scalar)
    if scalar == "bool":
        return "true" if number else "false"
    if scalar == "int64" and abs(number) < 2**31:
        return str(int(number)) if number >= 0 else f"({int(number)})"
    if not -(2**63) < number < 2**63:  # the least has no literal, and a folded one may have wrapped
        return f"static_cast<index>({int(number) % 2**64}ULL)"
    return f"static_cast<{c_type(value.type)}>({int(number)}LL)"


def c_expression(let: ir.Let, is_narrow: bool) -> str:
    """Gives the expression that computes a `Let`. In a narrow kernel, every int64 is a small index."""
    op, kind, given = let.op, let.result.type, let.arguments[-1].type
    operands = [c_value(argument) for argument in let.arguments]
    if op in _WRAPPING and kind.scalar == "int32":  # signed overflow would be undefined
        return f"int(unsigned({operands[0]}) {_INFIX[op]} unsigned({operands[1]}))"
    may_wrap = op in _WRAPPING and kind.scalar == "int64" and not is_narrow
    # What is divided is never negative, and dividing is cheaper unsigned.
    if may_wrap or (op in ("div", "mod") and not kind.is_float):
        return f"index(natural({operands[0]}) {_INFIX[op]} natural({operands[1]}))"
    if op in _UNFUSED and kind.is_float:
        return f"__{'f' if kind.scalar == 'float32' else 'd'}{op}_rn({', '.join(operands)})"
    if op in _INFIX:
        return f"{operands[0]} {_INFIX[op]} {operands[1]}"
    match op:
        case "neg":
            return f"-{operands[0]}"
        case "not":
            return f"!{operands[0]}"
        case "select":
            return "{} ? {} : {}".format(*operands)
        case "min" | "max":
            exact = "" if kind.is_float else f"<{c_type(kind)}>"
            return f"tw::{op}imum{exact}({operands[0]}, {operands[1]})"
        case "convert" if kind.scalar == "float16":
            return f"tw::to_half({operands[0]})"
        case "convert" if given.scalar == "float16":
            return f"tw::to_float({operands[0]})"
        case "convert":
            return f"static_cast<{c_type(kind)}>({operands[0]})"
        case "to_bfloat16" | "quick_exp2" | "quick_reciprocal":
            return f"tw::{op}({operands[0]})"
        case "to_int32":
            return f"__float2int_rn({operands[0]})"
        case "bitcast":
            return f"{_BITCASTS[kind.scalar]}({operands[0]})"
        case "shuffle":
            return f"{operands[0]}.at[{let.picks[0]}]"
        case "join":
            return "{{" + ", ".join(operands) + "}}"
    suffix = "f" if kind.scalar == "float32" else ""
    return f"{_RENAMED.get(op, op)}{suffix}({', '.join(operands)})"
