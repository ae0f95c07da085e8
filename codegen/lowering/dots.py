"""Emits a CPU's instructions for dot products or, where the processor lacks one, its portable twin.

Each function adds to `total` the products of the parts of two words, lane by lane.
"""

from collections.abc import Callable, Sequence

from codegen.builder import Builder
from codegen.ir import Literal, Type, Value
from tensor_ir.instructions.table import CPU_INSTRUCTIONS, WORD_BYTES

_WORD_BITS, _HALF_BITS, _BYTE_BITS = 32, 16, 8
_TWO_ONES = 0x00010001


def add_dot(b: Builder, name: str, total: Value, words: Sequence[Value]) -> Value:
    """Adds the dot product of the first half of `words` with the second to an accumulator."""
    return _EMITTERS[name](b, total, *(b.splat(word, total.type.lanes) for word in words))


def dot(b: Builder, name: str, words: Sequence[Value]) -> Value:
    """Gives such a dot product by itself."""
    kind = Type(CPU_INSTRUCTIONS[name].accumulator, max(word.type.lanes for word in words))
    return add_dot(b, name, Literal(kind, 0), words)


def is_native(b: Builder, name: str, lanes: int) -> bool:
    return CPU_INSTRUCTIONS[name].is_native(b.hardware.features, lanes * WORD_BYTES)


def _part(b: Builder, word: Value, number: int, bits: int, is_signed: bool) -> Value:
    """Gives one part of each lane, as a number as wide as the lane."""
    if not is_signed:
        return b.op("and", b.op("shr", word, number * bits) if number else word, (1 << bits) - 1)
    above = word.type.bits - (number + 1) * bits
    return b.op("shr", b.op("shl", word, above) if above else word, word.type.bits - bits)


def _by_parts(b: Builder, total: Value, x: Value, y: Value, bits: int, x_is_signed: bool) -> Value:
    """Multiplies the parts one at a time, which any processor can do."""
    for number in range(_WORD_BITS // bits):
        factors = _part(b, x, number, bits, x_is_signed), _part(b, y, number, bits, True)
        total = b.op("add", total, b.op("mul", *factors))
    return total


def _halves(b: Builder, total: Value, x: Value, y: Value) -> Value:
    if is_native(b, "vpmaddwd", total.type.lanes):
        return b.op("add", total, b.op("vpmaddwd", x, y))
    return _by_parts(b, total, x, y, _HALF_BITS, True)


def _bytes(b: Builder, total: Value, x: Value, y: Value, x_is_signed: bool) -> Value:
    """Takes the even bytes and then the odd ones as halves, since those cannot saturate."""
    if not is_native(b, "vpmaddwd", total.type.lanes):
        return _by_parts(b, total, x, y, _BYTE_BITS, x_is_signed)
    for number in range(_HALF_BITS // _BYTE_BITS):
        halves = (
            _part(b, b.reinterpret(word, "int16"), number, _BYTE_BITS, is_signed)
            for word, is_signed in ((x, x_is_signed), (y, True))
        )
        total = _halves(b, total, *(b.reinterpret(half, "int32") for half in halves))
    return total


def _vpdpbusd(b: Builder, total: Value, x: Value, y: Value) -> Value:
    if is_native(b, "vpdpbusd", total.type.lanes):
        return b.op("vpdpbusd", total, x, y)
    return _bytes(b, total, x, y, x_is_signed=False)


def _vpmaddubsw(b: Builder, total: Value, x: Value, y: Value) -> Value:
    if not is_native(b, "vpmaddubsw", total.type.lanes):
        return _bytes(b, total, x, y, x_is_signed=False)
    return _halves(b, total, b.op("vpmaddubsw", x, y), Literal(total.type, _TWO_ONES))


def _sdot(b: Builder, total: Value, x: Value, y: Value) -> Value:
    if is_native(b, "sdot", total.type.lanes):
        return b.op("sdot", total, x, y)
    return _bytes(b, total, x, y, x_is_signed=True)


def _smmla(b: Builder, total: Value, x0: Value, x1: Value, y0: Value, y1: Value) -> Value:
    """Serves a row by itself. `row_pairs` has the instruction proper, for two rows at once."""
    return _sdot(b, _sdot(b, total, x0, y0), x1, y1)


def _bfloat16_pairs(name: str) -> Callable[..., Value]:
    def emit(b: Builder, total: Value, x: Value, y: Value) -> Value:
        if is_native(b, name, total.type.lanes):
            return b.op(name, total, x, y)
        for op, amount in (("shl", _HALF_BITS), ("and", -(1 << _HALF_BITS))):
            factors = (b.bitcast(b.op(op, word, amount), "float32") for word in (x, y))
            total = b.op("fma", *factors, total)
        return total

    return emit


_EMITTERS: dict[str, Callable[..., Value]] = {
    "vpdpbusd": _vpdpbusd,
    "vpmaddwd": _halves,
    "vpmaddubsw": _vpmaddubsw,
    "vdpbf16ps": _bfloat16_pairs("vdpbf16ps"),
    "sdot": _sdot,
    "smmla": _smmla,
    "bfdot": _bfloat16_pairs("bfdot"),
}
