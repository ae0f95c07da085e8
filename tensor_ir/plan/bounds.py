"""Bounds inference, which finds the box of a producer that one trip of a consumer's loop needs.

If trip t covers `y` from `4*t` to `4*t + 3`, the reads `H[y]` and `H[y+2]` need the window of 6
elements from `4*t`. Throughout, `trips` gives the number of trips of each loop, by its counter.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensor_ir.expression import Read
from tensor_ir.index import Atom, Index, Wrapped
from tensor_ir.plan.nest import Loops, Range
from tilewright_runtime.sizes import is_ranged


class Box(NamedTuple):
    """The values `origin + range(size)`, where `origin` is in the counters of outer loops."""

    origin: Index
    size: int


class Extremes(NamedTuple):
    """A summary of some reads of one tensor, in which indices that differ by an offset count as one."""

    # For each dimension, each distinct index at its least offset, and how far its offsets spread.
    dimensions: list[list[tuple[Index, int]]]
    is_padded: bool  # whether some read has a border

    @staticmethod
    def of(reads: Sequence[Read]) -> "Extremes":
        dimensions = []
        for indices in zip(*(read.indices for read in reads), strict=True):
            offsets: dict[Index, list[int]] = {}
            for index in indices:
                offsets.setdefault(index - index.offset, []).append(index.offset)
            dimensions.append([(bare + min(at), max(at) - min(at)) for bare, at in offsets.items()])
        return Extremes(dimensions, any(read.border for read in reads))


class Reader(NamedTuple):
    """A nest that reads the producer, as seen from one trip of the loop that the producer is placed in."""

    boxes: Mapping[str, Box]  # what each of its axes covers in that iteration
    reads: Extremes
    extents: Mapping[str, int]  # of its whole axes


def consumer_boxes(space: Loops, depth: int) -> dict[str, Box]:
    """Gives what the nest that owns the loop covers of each axis, inside its first `depth` loops."""
    return {
        axis: Box(space.position(axis, depth), span) for axis, span in space.spans[depth].items()
    }


def producer_boxes(
    windows: Mapping[str, Range], outer: frozenset[str], trips: Mapping[str, int]
) -> dict[str, Box]:
    """Gives what a nest placed at or below the loop covers while the `outer` counters stand still."""
    boxes = {}
    for axis, covered in windows.items():
        fixed, moving = _split(covered.origin, outer.issuperset)
        low, high = moving.bounds(trips)
        boxes[axis] = Box(fixed + low, covered.size + high - low)
    return boxes


def needed_range(
    dimension: int,
    extent: int,
    readers: Sequence[Reader],
    trips: Mapping[str, int],
    may_be_empty: bool,
) -> Range:
    """Gives the union of all reads along a dimension; all of it, if that is not one moving window.

    The window of a padded or clamped read may start before the tensor does; `cut_at_start` gives
    the part to compute. Only if it `may_be_empty` can it lie wholly outside.
    """
    whole = Range(Index(), (extent,))
    windows = [
        _window(*at, reader, trips)
        for reader in readers
        for at in reader.reads.dimensions[dimension]
    ]
    known = [window for window in windows if window is not None]
    if len(known) < len(windows) or len({window.origin.terms for window in known}) > 1:
        return whole
    start = min(window.origin.offset for window in known)
    size = max(window.origin.offset + window.size for window in known) - start
    origin = Index(known[0].origin.terms, start)
    first, last = origin.bounds(trips)
    if first >= extent or last + size <= 0:
        return whole
    if not origin.terms:
        return Range(Index((), max(start, 0)), (min(start + size, extent) - max(start, 0),))
    # Only a padded read can have a window that lies wholly outside, with nothing to compute.
    is_padded = any(reader.reads.is_padded for reader in readers)
    if size >= extent or (is_padded and not may_be_empty and (last >= extent or first <= -size)):
        return whole
    # A window that starts near the end of the tensor is cut short there.
    cut = [extent - at for at in _origins(origin, trips, extent - size + 1, extent)]
    return Range(origin, (size, *cut), (origin * -1 + extent,) if last + size > extent else ())


def cut_at_start(computed: Range, window: Range, trips: Mapping[str, int]) -> Range:
    """Gives what is left from index 0 on of `computed`, which is all of `window` or its front.

    For the window `4*t - 1` of size 6, that is 5 elements from 0 at first, then 6 from 3, and so on.
    """
    if window.origin.bounds(trips)[0] >= 0:
        return computed
    origin = computed.origin.clamped(max(computed.origin.bounds(trips)[1], 0) + 1)
    skipped = origin - computed.origin
    cut = (window.size + at for at in _origins(window.origin, trips, 1 - window.size, 0))
    ends = tuple(end - skipped for end in (Index((), computed.size), *computed.ends))
    return Range(origin, tuple(sorted({*computed.lengths, *cut}, reverse=True)), ends)


def _origins(origin: Index, trips: Mapping[str, int], start: int, stop: int) -> range:
    """Gives the values from `start` and below `stop` that `origin` may take. They lie a stride apart."""
    first, last = origin.bounds(trips)
    stride = math.gcd(*(coefficient for _, coefficient in origin.terms))
    start = max(first, start)
    return range(start + (first - start) % stride, min(last + 1, stop), stride)


def rolled(window: Range, counter: str) -> Range | None:
    """Gives what is new in a window on each trip of `counter`: first all of it, then its front.

    It gives None if consecutive windows do not overlap. At an edge, nothing may be new.
    """
    halo = window.size - (window.origin.slope(counter) or 0)
    if not 0 < halo < window.size:
        return None
    skipped = Index.of(counter).clamped(2) * halo  # 0 on the first trip, and the halo after it
    lengths = {length - kept for length in window.lengths for kept in (0, halo) if length > kept}
    ends = tuple(end - skipped for end in (Index((), window.size), *window.ends))
    return Range(window.origin + skipped, tuple(sorted(lengths, reverse=True)), ends)


def _window(index: Index, spread: int, reader: Reader, trips: Mapping[str, int]) -> Box | None:
    """Gives the box of `index + range(spread + 1)` over all that the reader covers, if there is one."""
    if axis := index.variable:
        return Box(reader.boxes[axis].origin, reader.boxes[axis].size + spread)
    match index:
        case Index(((Wrapped("clamp", inner, extent), 1),), 0) if not (
            spread or is_ranged([extent])
        ):
            return _clamped_window(inner, extent, reader, trips)
    # Under // and %, there is a window only if the boxes move by whole multiples.
    used = {axis: reader.boxes[axis] for axis in index.variables()}
    index = index.substitute({axis: box.origin + Index.of(axis) for axis, box in used.items()})
    moving, within = _split(index, used.keys().isdisjoint)
    if not used.keys() >= set(within.variables()):
        return None
    low, high = within.bounds({axis: box.size for axis, box in used.items()})
    return Box(moving + low, high - low + 1 + spread)


def _clamped_window(
    inner: Index, extent: int, reader: Reader, trips: Mapping[str, int]
) -> Box | None:
    """Gives the window of an index before clamping, widened where it might miss the edge's element."""
    window = _window(inner, 0, reader, trips)
    if window is None:
        return None
    (first, last), (low, high) = window.origin.bounds(trips), inner.bounds(reader.extents)
    before = max(0, min(last, high) - (extent - 1))
    after = max(0, -max(first + window.size - 1, low))
    return Box(window.origin - before, window.size + before + after)


def _split(index: Index, is_chosen: Callable[[Sequence[str]], bool]) -> tuple[Index, Index]:
    """Splits an index in two: the offset and the terms whose variables are chosen, and the rest."""
    chosen: list[tuple[Atom, int]] = []
    others: list[tuple[Atom, int]] = []
    for term in index.terms:
        variables = Index((term,)).variables()
        (chosen if is_chosen(variables) else others).append(term)
    return Index(tuple(chosen), index.offset), Index(tuple(others))
