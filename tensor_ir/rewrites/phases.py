"""Turns a window with a stride into shorter windows with none, one for each phase of the image.

Winograd needs a stride of 1, so it does this first.

    Y[y] = sum over c:3, r:7 of X[c,2*y+r] * W[c,r]   becomes, with p = c % 2 as the phase,

    Y.phases[y,c:6] = X[c//2, 2*y+p]      Y.taps[c:6,r:4] = W[c//2, 2*r+p], or 0 past its end
    Y[y] = sum over c:6, r:4 of Y.phases[y+r,c] * Y.taps[c,r]
"""

import math
from dataclasses import replace
from typing import NamedTuple

from tensor_ir.expression import Axis, Call, Read, substitute
from tensor_ir.flat_stage import FlatStage
from tensor_ir.index import Index
from tensor_ir.rounding import ceil_div


class _Window(NamedTuple):
    """A dimension of the image that is read at `stride * place + tap`."""

    place: str
    stride: int


def in_phases(stage: FlatStage, image: Read, weights: Read, least_taps: int) -> list[FlatStage]:
    """Gives the `.phases` and `.taps` stages, and then the changed stage.

    It gives none unless some window has a stride and keeps `least_taps` taps in a phase.
    """
    windows = _windows(stage, image, weights, least_taps)
    if all(window.stride == 1 for window in windows.values()):
        return []
    channel, values = _channel_axis(stage, windows)
    taps = tuple(Axis(tap, ceil_div(stage.extents[tap], w.stride)) for tap, w in windows.items())

    halos = {windows[tap.name].place: tap.extent - 1 for tap in taps}
    rows = [
        Axis(axis.name, axis.extent + halos.get(axis.name, 0))
        for axis in stage.axes
        if axis.name in image.variables()
    ]
    pixel = substitute(replace(image, border="pad"), values)
    phases = FlatStage(f"{stage.name}.phases", (*rows, channel), pixel).simplified()

    values |= {tap: Index.of(tap, window.stride) + values[tap] for tap, window in windows.items()}
    filters = [axis for axis in stage.axes if axis.name in weights.variables()]
    weight = substitute(replace(weights, border="pad"), values)
    filter_ = FlatStage(f"{stage.name}.taps", (channel, *taps, *filters), weight).simplified()

    moved = {w.place: Index.of(w.place) + Index.of(tap) for tap, w in windows.items()}
    body = Call("mul", (substitute(phases.write, moved), filter_.write))
    return [phases, filter_, replace(stage, body=body, reduced=(channel, *taps))]


def _windows(stage: FlatStage, image: Read, weights: Read, least_taps: int) -> dict[str, _Window]:
    """Finds the windows whose first phase has at least `least_taps` taps, by the axis of the taps."""
    uses = [name for index in image.indices for name in index.variables()]
    reduced = {axis.name for axis in stage.reduced}
    windows = {}
    for index in image.indices:
        names = sorted(index.variables(), key=lambda name: name in reduced)
        if [name in reduced for name in names] != [False, True]:
            continue
        place, tap = names
        stride = index.slope(place) or 0
        slides = index.slope(tap) == 1 and stride > 0
        is_only_use = uses.count(place) == uses.count(tap) == 1 and place not in weights.variables()
        if slides and is_only_use and stage.extents[tap] > stride * (least_taps - 1):
            windows[tap] = _Window(place, stride)
    return windows


def _channel_axis(stage: FlatStage, windows: dict[str, _Window]) -> tuple[Axis, dict[str, Index]]:
    """Gives one axis that counts all phases and channels, and each reduced axis as a digit of it.

    With one axis for them all, even an image of three channels fills vectors.
    """
    radixes = {
        axis.name: windows[axis.name].stride if axis.name in windows else axis.extent
        for axis in stage.reduced
    }
    channel = Axis("phase", math.prod(radixes.values()))
    digits, unit = {}, 1
    for name, radix in reversed(radixes.items()):
        digits[name] = Index.of(channel.name) // unit % radix
        unit *= radix
    return channel, digits
