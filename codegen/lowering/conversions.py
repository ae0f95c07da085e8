"""Converts between the dtypes in memory and those of arithmetic, always rounding to nearest even."""

import math

from codegen.builder import Builder
from codegen.ir import Literal, Type, Value
from codegen.lowering.float16 import from_float16_bits, to_float16_bits
from tensor_ir.dtypes import arithmetic_dtype
from tilewright_runtime.tensors import INTEGERS

_LIMITS = {"int8": 2**7, "int32": 2**31}  # each holds from -limit to limit - 1
_BFLOAT16_SHIFT = 16  # a bfloat16 is the upper half of a float32
_BFLOAT16_NAN = 0x7FC0


def in_memory(dtype: str) -> str:
    """Gives the IR's scalar for a dtype. bfloat16 is held as int16, which works on every target."""
    return "int16" if dtype == "bfloat16" else dtype


def widened(b: Builder, value: Value, float_dtype: str) -> Value:
    """Converts a value as it was loaded to the dtype in which arithmetic on it is done."""
    if value.type.scalar == "int16":
        value = b.bitcast(b.op("shl", b.convert(value, "int32"), _BFLOAT16_SHIFT), "float32")
    elif value.type.scalar == "float16" and not b.hardware.converts_float16:
        value = from_float16_bits(b, value)
    return b.convert(value, arithmetic_dtype(value.type.scalar, float_dtype))


def narrowed(b: Builder, value: Value, scalar: str) -> Value:
    """Converts a value to `scalar`, which comes from `in_memory`. Integers saturate, and take NaN as 0."""
    if value.type.scalar == scalar:
        return value
    if scalar in INTEGERS:
        return _saturated(b, value, scalar)
    if scalar == "float64":
        return b.convert(value, scalar)
    value = b.convert(value, "float32")
    if scalar == "float16" and not b.hardware.converts_float16:
        return to_float16_bits(b, value)
    if scalar == "int16":
        return _to_bfloat16_bits(b, value)
    return b.convert(value, scalar)


def _to_bfloat16_bits(b: Builder, value: Value) -> Value:
    """Rounds a float32 by adding just under half a unit, or exactly half if the kept part is odd."""
    bits = b.bitcast(value, "int32")
    nearly_half = (1 << (_BFLOAT16_SHIFT - 1)) - 1
    raised = b.op("add", bits, nearly_half)
    is_odd = b.op("and", b.op("shr", bits, _BFLOAT16_SHIFT), 1)
    nearest = b.op("add", raised, is_odd)
    is_nan = b.op("ne", value, value)
    kept = b.op("shr", nearest, _BFLOAT16_SHIFT)
    return b.convert(b.op("select", is_nan, _BFLOAT16_NAN, kept), "int16")


def cast(b: Builder, value: Value, dtype: str, float_dtype: str) -> Value:
    """Emits a cast of the language, which gives what storing the value as `dtype` and loading it would."""
    if dtype == "float64":  # it changes nothing, since no arithmetic is wider
        return b.convert(value, float_dtype)
    return widened(b, narrowed(b, value, in_memory(dtype)), float_dtype)


def _saturated(b: Builder, value: Value, scalar: str) -> Value:
    """Converts a value to the nearest integer that `scalar` can hold."""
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
