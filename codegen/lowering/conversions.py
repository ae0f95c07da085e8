"""Converts between the dtypes in memory and those of arithmetic, always rounding to nearest even."""

import math

from codegen.builder import Builder
from codegen.ir import Literal, Type, Value
from codegen.lowering.float16 import from_float16_bits, to_float16_bits
from tensor_ir.dtypes import arithmetic_dtype
from tilewright_runtime.tensors import INTEGER_RANGES

# The IR's integers are all signed, and it has no bfloat16. So these dtypes are held as their bits.
_HELD_AS = {"bfloat16": "int16", "uint16": "int16", "uint8": "int8", "bool": "int8"}
_BFLOAT16_SHIFT = 16  # a bfloat16 is the upper half of a float32
_SMALL_INTEGERS = ("int8", "uint8", "int16", "uint16")
_BFLOAT16_NAN = 0x7FC0


def in_memory(dtype: str) -> str:
    """Gives the IR's scalar for the elements of a dtype."""
    return _HELD_AS.get(dtype, dtype)


def widened(b: Builder, value: Value, dtype: str, float_dtype: str) -> Value:
    """Converts an element of `dtype`, as it was loaded, to the dtype in which arithmetic on it is done."""
    if dtype == "bfloat16":
        value = b.bitcast(b.op("shl", b.convert(value, "int32"), _BFLOAT16_SHIFT), "float32")
    elif dtype == "float16" and not b.hardware.converts_float16:
        value = from_float16_bits(b, value)
    elif dtype == "bool":  # as in NumPy, any byte but 0 is true
        value = _truth(b, b.convert(value, "int32"))
    elif dtype in ("uint8", "uint16"):  # converting copies the top bit, which is no sign here
        value = b.op("and", b.convert(value, "int32"), INTEGER_RANGES[dtype][1])
    return b.convert(value, arithmetic_dtype(dtype, float_dtype))


def padded(b: Builder, value: Value, inside: Value | None, fill: float) -> Value:
    """Gives a widened element where it lies `inside` its tensor, and `fill` elsewhere. None is true."""
    if value.type.scalar == "int64":  # its largest value is 2**63 as a constant
        fill = min(fill, INTEGER_RANGES["int64"][1])
    return value if inside is None else b.op("select", inside, value, fill)


def narrowed(b: Builder, value: Value, dtype: str) -> Value:
    """Converts a value to an element of `dtype`, to be stored. Integers saturate, and take NaN as 0."""
    if value.type.scalar == in_memory(dtype):  # as are the elements that a GPU only copies
        return value
    if dtype == "bool":
        return b.convert(_truth(b, value), in_memory(dtype))
    if dtype in INTEGER_RANGES:
        return _saturated(b, value, dtype)
    if dtype == "float64":
        return b.convert(value, dtype)
    value = b.convert(value, "float32")
    if dtype == "float16" and not b.hardware.converts_float16:
        return to_float16_bits(b, value)
    if dtype == "bfloat16" and b.hardware.rounds_to_bfloat16:
        return b.convert(value, in_memory(dtype), "to_bfloat16")
    if dtype == "bfloat16":
        return _to_bfloat16_bits(b, value)
    return b.convert(value, dtype)


def _truth(b: Builder, value: Value) -> Value:
    """Gives an int32 that is 0 where the value is zero, and 1 elsewhere, also for NaN."""
    return b.op("select", b.op("ne", value, 0), Literal(Type("int32"), 1), 0)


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
    is_plain = dtype in _SMALL_INTEGERS and not (
        isinstance(value, Literal) or b.hardware.rounds_to_int32
    )
    if is_plain and value.type.bits >= Type("int32").bits:
        return _clamped(b, value, dtype)
    return widened(b, narrowed(b, value, dtype), dtype, float_dtype)


def _clamped(b: Builder, value: Value, dtype: str) -> Value:
    """Gives the nearest int32 that a dtype of 8 or 16 bits can hold. Every float holds both its ends."""
    least, most = INTEGER_RANGES[dtype]
    if not value.type.is_float:
        return b.convert(b.op("min", b.op("max", value, least), most), "int32")
    if least:  # otherwise NaN takes the same way as a negative number
        value = b.op("select", b.op("eq", value, value), value, 0.0)
    value = b.op("select", b.op("lt", float(least), value), value, float(least))
    value = b.op("select", b.op("lt", value, float(most)), value, float(most))
    return b.convert(b.op("round", value), "int32")


def _saturated(b: Builder, value: Value, dtype: str) -> Value:
    """Converts a value to the nearest integer that `dtype` can hold."""
    (least, most), scalar = INTEGER_RANGES[dtype], in_memory(dtype)
    if (
        isinstance(value, Literal)
        and not isinstance(value.value, tuple)
        and math.isfinite(value.value)
    ):
        nearest = min(max(round(value.value), least), most)
        if nearest > INTEGER_RANGES[scalar][1]:  # an unsigned value's top bit is the IR's sign
            nearest -= most + 1
        return Literal(Type(scalar, value.type.lanes), nearest)
    if b.hardware.rounds_to_int32 and value.type.scalar == "float32" and dtype != "int64":
        value = b.convert(value, "int32", "to_int32")
    if not value.type.is_float:
        if dtype != "int64":
            value = b.op("min", b.op("max", value, least), most)
        return b.convert(value, scalar)
    if dtype in _SMALL_INTEGERS:
        return b.convert(_clamped(b, value, dtype), scalar)
    # float32 cannot hold the largest int32, so the top is put back after converting.
    rounded = b.op("round", b.op("select", b.op("eq", value, value), value, 0.0))
    too_large = b.op("le", float(most + 1), rounded)
    safe = b.op(
        "select", too_large, 0.0, b.op("select", b.op("lt", rounded, least), least, rounded)
    )
    whole = b.convert(safe, arithmetic_dtype(dtype, value.type.scalar))
    return b.convert(b.op("select", too_large, most, whole), scalar)
