"""Conversions between the dtypes in memory and those of arithmetic. All round to nearest even."""

import math

from codegen.builder import Builder
from codegen.ir import Literal, Type, Value
from codegen.lowering.float16 import from_float16_bits, to_float16_bits
from tensor_ir.dtypes import arithmetic_dtype
from tilewright_runtime.tensors import INTEGERS

_LIMITS = {"int8": 2**7, "int32": 2**31}


def in_memory(dtype: str) -> str:
    """The IR's scalar for a dtype. bfloat16 is handled as its bits, which works on every target."""
    return "int16" if dtype == "bfloat16" else dtype


def widened(b: Builder, value: Value, float_dtype: str) -> Value:
    if value.type.scalar == "int16":
        value = b.bitcast(b.op("shl", b.convert(value, "int32"), 16), "float32")
    elif value.type.scalar == "float16" and not b.hardware.converts_float16:
        value = from_float16_bits(b, value)
    return b.convert(value, arithmetic_dtype(value.type.scalar, float_dtype))


def narrowed(b: Builder, value: Value, scalar: str) -> Value:
    """`value` as a scalar of `in_memory`. Integers saturate, and NaN becomes 0."""
    if value.type.scalar == scalar:
        return value
    if scalar in INTEGERS:
        return _saturated(b, value, scalar)
    if scalar == "float64":
        return b.convert(value, scalar)
    value = b.convert(value, "float32")
    if scalar == "float16" and not b.hardware.converts_float16:
        return to_float16_bits(b, value)
    if scalar != "int16":
        return b.convert(value, scalar)
    bits = b.bitcast(value, "int32")
    nearest = b.op("add", b.op("add", bits, 0x7FFF), b.op("and", b.op("shr", bits, 16), 1))
    return b.convert(
        b.op("select", b.op("ne", value, value), 0x7FC0, b.op("shr", nearest, 16)), scalar
    )


def cast(b: Builder, value: Value, dtype: str, float_dtype: str) -> Value:
    if dtype == "float64":  # it changes nothing, since no arithmetic is wider
        return b.convert(value, float_dtype)
    return widened(b, narrowed(b, value, in_memory(dtype)), float_dtype)


def _saturated(b: Builder, value: Value, scalar: str) -> Value:
    limit = _LIMITS[scalar]
    if (
        isinstance(value, Literal)
        and not isinstance(value.value, tuple)
        and math.isfinite(value.value)
    ):
        return Literal(
            Type(scalar, value.type.lanes), min(max(round(value.value), -limit), limit - 1)
        )
    if not value.type.is_float:
        return b.convert(b.op("min", b.op("max", value, -limit), limit - 1), scalar)
    # float32 cannot hold the largest int32, so the top is put back after converting.
    rounded = b.op("round", b.op("select", b.op("eq", value, value), value, 0.0))
    too_large = b.op("le", float(limit), rounded)
    safe = b.op(
        "select", too_large, 0.0, b.op("select", b.op("lt", rounded, -limit), -limit, rounded)
    )
    return b.convert(b.op("select", too_large, limit - 1, b.convert(safe, "int32")), scalar)
