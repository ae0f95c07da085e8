"""Emits Arm's `smmla`, which multiplies two rows by two columns at once.

Two rows of a tile, each with four columns, then share their two accumulators in another order:

    a0 a1 a2 a3        a0 a1 b0 b1
    b0 b1 b2 b3   as   a2 a3 b2 b3

Both start as zeros, so the order is only put right once, after the last term.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from codegen.builder import Builder
from codegen.ir import Value
from codegen.lowering.dots import is_native
from tensor_ir.plan.formula import Apply
from tensor_ir.plan.nest import Nest

Slot: TypeAlias = tuple[
    int, ...
]  # the counters of the unrolled loops that have their own accumulators

_NAME = "smmla"
_ZIPS = ((0, 4, 1, 5), (2, 6, 3, 7))
_HALVES = ((0, 1, 4, 5), (2, 3, 6, 7))


class RowPairs:
    """RowPairs pairs up the accumulators of one tile. Without `smmla` it has no pairs."""

    def __init__(
        self, b: Builder, nest: Nest, term: int, accumulating: Sequence[str], slots: Sequence[Slot]
    ) -> None:
        self._b, self._rows_come_first = b, True
        self.second_of: dict[Slot, Slot] = {}
        step, vector = nest.formula.steps[term], nest.space.vector
        if not (isinstance(step, Apply) and step.function == _NAME and vector):
            return
        first, second = (nest.formula.axes[step.arguments[n]] for n in (0, -1))
        self._rows_come_first = vector.axis not in first
        rows, columns = (first, second) if self._rows_come_first else (second, first)
        loops = [loop for loop in nest.space.unrolled if loop.counter in accumulating]
        places = [n for n, loop in enumerate(loops) if loop.axis in rows - columns]
        if places and vector.axis not in rows and is_native(b, _NAME, nest.space.lanes):
            at = places[0]
            following = ((s, (*s[:at], s[at] + 1, *s[at + 1 :])) for s in slots if s[at] % 2 == 0)
            self.second_of = {slot: other for slot, other in following if other in slots}

    def add(
        self, totals: Sequence[Value], upper: Sequence[Value], lower: Sequence[Value]
    ) -> list[Value]:
        """Adds one step to a pair's accumulators. `upper` and `lower` are the four words of each row."""
        b = self._b
        rows, columns = (slice(2), slice(2, 4))[:: 1 if self._rows_come_first else -1]
        lanes = totals[0].type.lanes
        left = b.join([*upper[rows], *lower[rows]])
        words = [b.splat(word, lanes) for word in upper[columns]]
        return [
            b.op(_NAME, total, left, b.shuffle(words, picks))
            for total, picks in zip(totals, _ZIPS, strict=True)
        ]

    def in_order(self, totals: Mapping[Slot, Value]) -> list[Value]:
        """Gives the finished accumulators with one row in each."""
        ordered = dict(totals)
        for pair in self.second_of.items():
            for slot, picks in zip(pair, _HALVES, strict=True):
                ordered[slot] = self._b.shuffle([totals[each] for each in pair], picks)
        return list(ordered.values())
