"""Indices that remember the arithmetic that made them.

An `Index` is always in normal form, with its terms sorted by name. A window's `2*y + 1*r - 0` is
`r+2*y` there, which no longer shows the stride, the dilation and the padding. A named op's program is
part of its JSON export, so its axes are `SpelledIndex` and print as the operator wrote them. The
canonical program has plain indices again, so a spelling never reaches a key or a kernel.
"""

from __future__ import annotations

from typing import NamedTuple

from tensor_ir.index import Index


class Spelling(NamedTuple):
    """A spelling is the last operation that made an index."""

    left: Index | int
    operator: str
    right: Index | int


class SpelledIndex(Index):
    """An index whose arithmetic gives the usual result, and also records how it came about."""

    spelling: Spelling | None = None  # None for an axis by itself

    @staticmethod
    def of_axis(name: str) -> SpelledIndex:
        return SpelledIndex(((name, 1),))

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        return _spelled(_plain(self) + other, self, "+", other)

    def __sub__(self, other: Index | int) -> Index:
        subtracted = _plain(other) if isinstance(other, Index) else other
        return _spelled(_plain(self) - subtracted, self, "-", other)

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        return _spelled(_plain(self) * factor, self, "*", factor)

    def __rmul__(self, factor: int) -> Index:  # type: ignore[override]
        return _spelled(_plain(self) * factor, factor, "*", self)

    def __floordiv__(self, by: int) -> Index:
        return _spelled(_plain(self) // by, self, "//", by)

    def __mod__(self, by: int) -> Index:
        return _spelled(_plain(self) % by, self, "%", by)


def spelling_of(index: Index | int) -> Spelling | None:
    return index.spelling if isinstance(index, SpelledIndex) else None


def _plain(index: Index) -> Index:
    return Index(index.terms, index.offset)


def _spelled(result: Index, left: Index | int, operator: str, right: Index | int) -> Index:
    spelled = SpelledIndex(*result)
    spelled.spelling = Spelling(left, operator, right)
    return spelled
