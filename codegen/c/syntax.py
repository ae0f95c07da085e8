"""Spells the loop IR's types and constants in C."""

import math
import struct

from codegen.ir import Literal, Type

# A vector of booleans has 0 or -1 in 32 bits. A float16 is held as its bits.
_SCALARS = {
    "bool": "int32_t", "int8": "int8_t", "int16": "int16_t", "int32": "int32_t", "int64": "int64_t",
    "float16": "int16_t", "float32": "float", "float64": "double",
}  # fmt: skip


def held_as(kind: Type) -> Type:
    """Gives the type in which C holds a value, which differs for booleans and float16."""
    return Type({"bool": "int32", "float16": "int16"}.get(kind.scalar, kind.scalar), kind.lanes)


def element(kind: Type) -> str:
    return _SCALARS[kind.scalar]


def short(kind: Type) -> str:
    """Gives a type's short name, such as `f32x8`."""
    held = held_as(kind)
    return f"{held.scalar[0]}{held.bits}x{held.lanes}"


def size_bytes(kind: Type) -> int:
    return held_as(kind).bits // 8 * kind.lanes


def float_suffix(kind: Type) -> str:
    """Gives the ending of a float's constants and library functions, as in `1.0f` and `sqrtf`."""
    return "f" if kind.bits == 32 else ""


def numbers(literal: Literal) -> str:
    """Gives a literal's number for each of its lanes, with commas between."""
    kind, value = literal
    lanes = value if isinstance(value, tuple) else (value,) * kind.lanes
    return ", ".join(_number(kind, lane) for lane in lanes)


def _number(kind: Type, value: float) -> str:
    """Spells one lane of a constant. A float is first rounded to its type, and a float16 becomes its bits."""
    if kind.scalar == "bool":
        true = "-1" if kind.lanes > 1 else "1"
        return true if value else "0"
    if not kind.is_float:
        return str(int(value)) if value > -(2**31) else f"(-{-int(value) - 1} - 1)"
    if kind.bits < 64:
        code = "f" if kind.bits == 32 else "e"
        try:
            bits = struct.pack(code, value)
        except OverflowError:
            bits = struct.pack(code, math.copysign(math.inf, value))
        if kind.bits == 16:
            return str(struct.unpack("h", bits)[0])
        (value,) = struct.unpack(code, bits)
    suffix = float_suffix(kind)
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        return f"-__builtin_inf{suffix}()" if value < 0 else f"__builtin_inf{suffix}()"
    return f"{float(value)!r}{suffix}"
