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


class Reader(NamedTuple):
    boxes: Mapping[str, Box]  # what each of its axes covers in that iteration
    reads: Sequence[Read]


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
    windows = [_window(read, dimension, r.boxes) for r in readers for read in r.reads]
    known = [window for window in windows if window is not None]
    if len(known) < len(windows) or len({window.origin.terms for window in known}) > 1:
        return whole
    start = min(window.origin.offset for window in known)
    size = max(window.origin.offset + window.size for window in known) - start
    origin = Index(known[0].origin.terms, start)
    first, last = origin.bounds(trips)
    # Only a padded read can have a window that lies wholly outside, with nothing to compute.
    is_padded = any(read.border for reader in readers for read in reader.reads)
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


def _window(read: Read, dimension: int, boxes: Mapping[str, Box]) -> Box | None:
    index, sizes = read.indices[dimension], {axis: box.size for axis, box in boxes.items()}
    if index.is_affine:
        low, high = index.bounds(sizes)
        moving = index.substitute({axis: box.origin for axis, box in boxes.items()})
        return Box(moving + (low - index.offset), high - low + 1)
    # Under // and %, there is a window only if the boxes move by whole multiples.
    index = index.substitute({axis: box.origin + Index.of(axis) for axis, box in boxes.items()})
    moving = Index(tuple(t for t in index.terms if isinstance(t[0], str) and t[0] not in boxes))
    if not boxes.keys() >= set((index - moving).variables()):
        return None
    low, high = (index - moving).bounds(sizes)
    return Box(moving + low, high - low + 1)
