"""Shrinks a local array to the part that a schedule has in use at one time.

If a loop's row is one of the array's subscripts wherever it is used, then no two trips touch the same
element, and they can all reuse one tile of that axis. That goes on inwards for as long as every loop is of
this sort, so that an expanded scalar is one number again unless the schedule has a use for more.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensor_ir.loops.affine import Affine
from tensor_ir.loops.planned import STRIP
from tensor_ir.loops.scanning import Level
from tensor_ir.loops.statements import Array, Statement
from tensor_ir.loops.tree import Kind, Loop, Node, band_of, names_in


class _Window(NamedTuple):
    """A window is the part of an axis that is stored: `size` elements from the subscript `start`."""

    size: int
    start: Affine


@dataclass(frozen=True)
class Storage:
    """A storage is the part of a local array that has memory: a window on some axes, and all of the rest.

    If it `is_private`, each thread has a copy of its own.
    """

    array: Array
    windows: dict[int, _Window] = field(default_factory=dict)  # by axis
    is_private: bool = False

    @property
    def stored(self) -> Array:
        sizes = (
            self.windows[n].size if n in self.windows else s for n, s in enumerate(self.array.shape)
        )
        return replace(self.array, shape=tuple(sizes))

    def offset(self, subscripts: tuple[Affine, ...]) -> Affine:
        moved = (
            x - self.windows[n].start if n in self.windows else x for n, x in enumerate(subscripts)
        )
        return self.stored.offset(tuple(moved))


def levels_of(loop: Loop, depth: int) -> list[Level]:
    """Gives the levels of a loop's band. A wavefront's first coordinate is the number of its diagonal."""
    band = band_of(loop)
    if loop.kind is Kind.WAVEFRONT and len(band) == 2:
        diagonal, place = Affine.of(depth), Affine.of(depth + 1)
        return [Level(loop, place), Level(band[1], diagonal - place)]
    return [Level(own, Affine.of(depth + number)) for number, own in enumerate(band)]


def storage_of(
    array: Array,
    statements: Sequence[Statement],
    nests: Sequence[Node],
    width: Callable[[Loop], int],
) -> Storage:
    """Gives an array's storage under a schedule. `width` gives the trips that a loop runs together."""
    storage, depth = Storage(array), 0
    users = {s.name: s for s in statements if any(e.array == array.name for e in s.accesses)}
    while array.is_local:
        holders = [node for node in nests if not users.keys().isdisjoint(names_in(node))]
        if len(holders) != 1 or not isinstance(loop := holders[0], Loop):
            break
        levels, windows = levels_of(loop, depth), dict(storage.windows)
        for own, trip in levels:
            if not (matched := _matching_axis(array, users, own)):
                return storage
            axis, shift = matched
            together = width(own)
            first = Affine.of(STRIP + depth) if together > 1 else trip
            if together * own.step < (windows[axis].size if axis in windows else array.shape[axis]):
                windows[axis] = _Window(together * own.step, first * own.step - shift)
        is_threaded = loop.kind in (Kind.PARALLEL, Kind.WAVEFRONT)
        storage = Storage(array, windows, storage.is_private or is_threaded)
        nests, depth = levels[-1].loop.body, depth + len(levels)
    return storage


def _matching_axis(array: Array, users: dict[str, Statement], loop: Loop) -> tuple[int, int] | None:
    """Gives an axis whose subscript the loop's row exceeds by one number everywhere, and that number."""
    for axis in range(len(array.shape)):
        gaps = {
            loop.row_of[name].affine - element.subscripts[axis]
            for name, statement in users.items()
            for element in statement.accesses
            if element.array == array.name
        }
        if len(gaps) == 1 and not (gap := gaps.pop()).terms:
            return axis, gap.constant
    return None
