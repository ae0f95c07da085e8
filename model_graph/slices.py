"""Slices of a dimension, whose size and ends may be run-time sizes.

Python and ONNX clip a slice's ends to its dimension. If that would happen for only some sizes, the
model gets a condition that rules those sizes out, so a call with one is refused and not answered wrongly:

    positions[:tokens], of 512 positions   is   Run(0, tokens), if tokens <= 512
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from model_graph.nodes import UnsupportedError
from tilewright_runtime.sizes import is_ranged, least, most
from tilewright_runtime.sizing import Condition

Assume: TypeAlias = Callable[[Condition], object]  # notes what a model's sizes must meet


class Run(NamedTuple):
    """A run is like a `range` of `length` places, but its start and its length may be run-time sizes."""

    start: int
    length: int
    step: int = 1


def run_of(places: range | Run) -> Run:
    return Run(places.start, len(places), places.step) if isinstance(places, range) else places


def whole_runs(shape: tuple[int, ...]) -> list[Run]:
    return [Run(0, size) for size in shape]


def sliced(size: int, places: slice, assume: Assume) -> Run:
    """Gives the run that Python's `range(size)[places]` is."""
    start, stop, step = places.start, places.stop, places.step or 1
    if not is_ranged([size, start, stop, step]):
        return run_of(range(size)[places])
    if is_ranged([step]):
        raise UnsupportedError("its step is a size that varies")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clipped(end: int | None, default: int) -> int:
        if end is None:
            return default
        end = end + size if end < 0 else end
        if most(end - low) <= 0 or least(end - high) >= 0:
            return low if most(end - low) <= 0 else high
        assume(Condition(low, end, "a slice would start before its tensor"))
        assume(Condition(end, high, "a slice would end past its tensor"))
        return end

    first, last = (
        clipped(start, low if step > 0 else high),
        clipped(stop, high if step > 0 else low),
    )
    distance = last - first if step > 0 else first - last
    if most(distance) <= 0:
        return Run(0, 0, step)
    assume(Condition(0, distance, "a slice would end before it starts"))
    return Run(first, (distance + abs(step) - 1) // abs(step), step)
