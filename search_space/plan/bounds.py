"""Bounds inference: the box of a producer that one iteration of a consumer's loop needs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from search_space.expression import Read
from search_space.index import Index
from search_space.plan.nest import Loops, Range


class Box(NamedTuple):
    """The values `origin + range(size)`, where `origin` is in the counters of outer loops."""

    origin: Index
    size: int


class Extremes(NamedTuple):
    """Some reads of one tensor. Those that differ only in an offset count as one."""

    dimensions: list[
        list[tuple[Index, int]]
    ]  # each index at its least offset, and how far they spread
    is_padded: bool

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
    boxes: Mapping[str, Box]  # what each of its axes covers in that iteration
    reads: Extremes


def host_boxes(space: Loops, depth: int) -> dict[str, Box]:
    """What the nest that owns the loop covers inside its first `depth` loops."""
    return {
        axis: Box(space.position(axis, depth), span) for axis, span in space.spans[depth].items()
    }


def guest_boxes(
    windows: Mapping[str, Range], outer: frozenset[str], trips: Mapping[str, int]
) -> dict[str, Box]:
    """What a nest placed at or below the loop covers while the `outer` counters stand still."""
    boxes = {}
    for axis, covered in windows.items():
        terms = covered.origin.terms
        low, high = Index(tuple(term for term in terms if term[0] not in outer)).bounds(trips)
        fixed = Index(
            tuple(term for term in terms if term[0] in outer), covered.origin.offset + low
        )
        boxes[axis] = Box(fixed, covered.size + high - low)
    return boxes


def needed_range(
    dimension: int, extent: int, readers: Sequence[Reader], trips: Mapping[str, int]
) -> Range:
    """The union of all reads along one dimension; all of it, if that is not one moving window."""
    whole = Range(Index(), (extent,))
    windows = [_window(*at, r.boxes) for r in readers for at in r.reads.dimensions[dimension]]
    known = [window for window in windows if window is not None]
    if len(known) < len(windows) or len({window.origin.terms for window in known}) > 1:
        return whole
    start = min(window.origin.offset for window in known)
    size = max(window.origin.offset + window.size for window in known) - start
    origin = Index(known[0].origin.terms, start)
    first, last = origin.bounds(trips)
    # Only a padded read can have a window that lies wholly outside, with nothing to compute.
    is_padded = any(reader.reads.is_padded for reader in readers)
    if first < 0 or size >= extent or (last if is_padded else first) >= extent:
        return whole
    if not origin.terms:
        return Range(origin, (min(size, extent - start),))
    # Windows that stick out of the tensor are cut. Origins lie `stride` apart, so few lengths arise.
    stride = math.gcd(*(coefficient for _, coefficient in origin.terms))
    first_cut = max(first, extent - size + 1)
    first_cut += (first - first_cut) % stride
    cut = [extent - at for at in range(first_cut, min(last, extent - 1) + 1, stride)]
    return Range(origin, (size, *cut), (origin * -1 + extent,) if cut else ())


def rolled(window: Range, counter: str) -> Range | None:
    """What is new in a window on each trip of `counter`: all of it first, then only its front.

    None if consecutive windows do not overlap. At an edge, nothing may be new.
    """
    halo = window.size - (window.origin.slope(counter) or 0)
    if not 0 < halo < window.size:
        return None
    skipped = Index.of(counter).clamped(2) * halo
    lengths = {length - kept for length in window.lengths for kept in (0, halo) if length > kept}
    ends = tuple(end - skipped for end in (Index((), window.size), *window.ends))
    return Range(window.origin + skipped, tuple(sorted(lengths, reverse=True)), ends)


def _window(index: Index, spread: int, boxes: Mapping[str, Box]) -> Box | None:
    if axis := index.variable:
        return Box(boxes[axis].origin, boxes[axis].size + spread)
    # Under // and %, there is a window only if the boxes move by whole multiples.
    used = {axis: boxes[axis] for axis in index.variables()}
    index = index.substitute({axis: box.origin + Index.of(axis) for axis, box in used.items()})
    moving = Index(tuple(t for t in index.terms if isinstance(t[0], str) and t[0] not in used))
    within = Index(tuple(term for term in index.terms if term not in moving.terms), index.offset)
    if not used.keys() >= set(within.variables()):
        return None
    low, high = within.bounds({axis: box.size for axis, box in used.items()})
    return Box(moving + low, high - low + 1 + spread)
