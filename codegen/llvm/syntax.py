"""Spells the loop IR's types, values and simple operations in LLVM."""

import functools
import math
import struct

from codegen.ir import Type, Value, Var

_FLOATS = {"float16": "half", "float32": "float", "float64": "double"}

# No fast-math flag is ever set: a multiply and an add are fused only where the IR says `fma`.
FLOAT_INSTRUCTIONS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "neg": "fneg", "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
INTEGER_INSTRUCTIONS = {
    "add": "add", "sub": "sub", "mul": "mul", "div": "udiv", "mod": "urem", "shl": "shl",
    "shr": "ashr", "opaque": "freeze", "and": "and", "or": "or",
    "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne",
}  # fmt: skip
INTRINSICS = {
    "fma": "fmuladd", "abs": "fabs", "copysign": "copysign", "floor": "floor", "sqrt": "sqrt",
    "sin": "sin", "cos": "cos", "min": "smin", "max": "smax", "any": "vector.reduce.or",
    "round": "roundeven", "opaque": "arithmetic.fence",
}  # fmt: skip


@functools.cache
def type_name(kind: Type) -> str:
    scalar = _FLOATS.get(kind.scalar, f"i{kind.bits}")
    return scalar if kind.lanes == 1 else f"<{kind.lanes} x {scalar}>"


def suffix(kind: Type) -> str:
    """Gives a type as it appears in an intrinsic's name, such as `v8f32`."""
    scalar = f"f{kind.bits}" if kind.is_float else f"i{kind.bits}"
    return f"v{kind.lanes}{scalar}" if kind.lanes > 1 else scalar


def name(value: Value) -> str:
    """Gives a value as an operand without its type: a variable's name, or a constant."""
    if isinstance(value, Var):
        return f"%{value.name}"
    scalar, element = value.type.scalar, type_name(Type(value.type.scalar))
    if isinstance(value.value, tuple):
        return f"<{', '.join(f'{element} {_number(scalar, n)}' for n in value.value)}>"
    number = _number(scalar, value.value)
    return number if value.type.lanes == 1 else f"splat ({element} {number})"


def typed(value: Value) -> str:
    return f"{type_name(value.type)} {name(value)}"


def lane_numbers(picks: tuple[int, ...]) -> str:
    """Gives the last operand of a shufflevector. A negative pick becomes poison."""
    numbers = ", ".join("i32 poison" if pick < 0 else f"i32 {pick}" for pick in picks)
    return f"<{len(picks)} x i32> <{numbers}>"


def _number(scalar: str, value: float) -> str:
    """Spells one lane of a constant. A float is given as the bits of a double, which is exact."""
    if scalar == "bool":
        return "true" if value else "false"
    if scalar.startswith("int"):
        return str(int(value))
    if scalar == "float32":  # LLVM wants a double that is exactly a float
        try:
            (value,) = struct.unpack("f", struct.pack("f", value))
        except OverflowError:
            value = math.copysign(math.inf, value)
    return f"0x{struct.pack('>d', value).hex().upper()}"
