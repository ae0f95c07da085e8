"""Emits a word: several narrow values side by side in 32 bits, with the first in the lowest.

Mostly the parts are the same formula of neighbours in memory. That is then worked out once, on a vector
with a lane for each part, whose bits are the words. Other parts are shifted into place one by one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from codegen.builder import Builder
from codegen.ir import Value
from tensor_ir.expression import DISPLACED, INNER_SUM, POSITION, WORD, Read
from tensor_ir.plan.formula import Apply, Formula

_WORD_BITS, _BYTE_BITS, _BFLOAT16_SHIFT = 32, 8, 16


class Place(NamedTuple):
    """A place is one point of a tile, as a word needs it."""

    value: Callable[[int], Value]  # gives that of a step
    # Loads reads as one vector if they are neighbours. Elements of just so many bits are not widened.
    run: Callable[[Sequence[Read], int | None], Value | None]
    apply: Callable[
        [Apply, Mapping[int, Value]], Value
    ]  # emits a step on these values of its arguments


def emit_word(b: Builder, formula: Formula, parts: tuple[int, ...], place: Place) -> Value:
    """Gives the words whose parts are these steps. A float's part is its upper half."""
    bits = _WORD_BITS // len(parts)
    if bits >= _BYTE_BITS and (wide := _Widening(b, formula, place).of(parts, bits)):
        wide = b.splat(wide, max(wide.type.lanes, len(parts)))
        return b.reinterpret(b.convert(_as_bits(b, wide), f"int{bits}"), "int32")
    word = None
    for number, part in enumerate(parts):
        value = _as_bits(b, place.value(part))
        if number < len(parts) - 1:
            value = b.op("and", value, (1 << bits) - 1)
        word = value if word is None else b.op("or", word, b.op("shl", value, number * bits))
    assert word is not None
    return word


def _as_bits(b: Builder, value: Value) -> Value:
    return b.op("shr", b.bitcast(value, "int32"), _BFLOAT16_SHIFT) if value.type.is_float else value


class _Widening:
    """Evaluates like steps as one vector, in which each word's parts are neighbours."""

    def __init__(self, b: Builder, formula: Formula, place: Place) -> None:
        self._b, self._steps, self._place = b, formula.steps, place
        self._known: dict[tuple[int, ...], Value | None] = {}

    def of(self, parts: tuple[int, ...], bits: int | None = None) -> Value | None:
        """Gives the vector, a scalar if all lanes are alike, or None if the steps are not alike."""
        if parts not in self._known:
            self._known[parts] = self._widened(parts, bits)
        return self._known[parts]

    def _widened(self, parts: tuple[int, ...], bits: int | None) -> Value | None:
        b, steps = self._b, [self._steps[number] for number in parts]
        if len(set(parts)) == 1:
            value = self._place.value(parts[0])
            picks = [lane for lane in range(value.type.lanes) for _ in parts]
            return b.shuffle([value], picks) if value.type.lanes > 1 else value
        if len(reads := [step for step in steps if isinstance(step, Read)]) == len(steps):
            return self._place.run(reads, bits)
        calls = [step for step in steps if isinstance(step, Apply)]
        if len(calls) < len(steps) or len({call.function for call in calls}) > 1:
            return None
        if calls[0].function in (DISPLACED, POSITION, WORD, INNER_SUM):
            return None
        columns = list(zip(*(call.arguments for call in calls), strict=True))
        values = list(filter(None, map(self.of, columns)))
        if len(values) < len(columns) or len({column[0] for column in columns}) < len(set(columns)):
            return None
        lanes = max(value.type.lanes for value in values)
        for number, value in enumerate(values):
            if 1 < value.type.lanes < lanes:  # it is the same for all words
                values[number] = b.shuffle([value], [n % len(parts) for n in range(lanes)])
        return self._place.apply(calls[0], dict(zip(calls[0].arguments, values, strict=True)))
