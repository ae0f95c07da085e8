"""A window with a stride becomes shorter windows with none, one for each phase of the image.

Y[y] = sum over c:3, r:7 of X[c,2*y+r] * W[c,r]   becomes, with p = c // 3 as the phase,

Y.phases[y,c:6] = X[c%3, 2*y+p]      Y.taps[c:6,r:4] = W[c%3, 2*r+p], or 0 past its end
Y[y] = sum over c:6, r:4 of Y.phases[y+r,c] * Y.taps[c,r]
"""

import math
from dataclasses import replace

from tensor_ir.expression import Axis, Call, Read, substitute
from tensor_ir.graph import FlatStage
from tensor_ir.index import Index
from tensor_ir.rounding import ceil_div


def in_phases(stage: FlatStage, image: Read, weights: Read, least_taps: int) -> list[FlatStage]:
    """The two new stages and the changed one; none unless a window keeps so many taps."""
    uses = [name for index in image.indices for name in index.variables()]
    reduced = {axis.name: axis for axis in stage.reduced}
    windows: dict[str, tuple[str, int]] = {}  # by tap: the axis that it moves along, and the stride
    for index in image.indices:
        names = sorted(index.variables(), key=lambda name: name in reduced)
        if [name in reduced for name in names] == [False, True] and index.slope(names[1]) == 1:
            place, tap, stride = *names, index.slope(names[0]) or 0
            is_own = uses.count(place) == uses.count(tap) == 1 and place not in weights.variables()
            if is_own and stride > 0 and reduced[tap].extent > stride * (least_taps - 1):
                windows[tap] = place, stride
    # Phases and channels become one axis, so that even an image of three channels fills vectors.
    digits = {
        name: windows[name][1] if name in windows else a.extent for name, a in reduced.items()
    }
    if all(stride == 1 for _, stride in windows.values()):
        return []
    channel, values, below = Axis("phase", math.prod(digits.values())), dict[str, Index](), 1
    for name, count in reversed(digits.items()):
        values[name], below = Index.of(channel.name) // below % count, below * count
    taps = {tap: Axis(tap, ceil_div(reduced[tap].extent, s)) for tap, (_, s) in windows.items()}
    reaches = {place: taps[tap].extent - 1 for tap, (place, _) in windows.items()}
    rows = (Axis(a.name, a.extent + reaches.get(a.name, 0)) for a in stage.axes if a.name in uses)
    pixel = substitute(replace(image, border="pad"), values)
    phases = FlatStage(f"{stage.name}.phases", (*rows, channel), pixel).simplified()
    values |= {tap: Index.of(tap, stride) + values[tap] for tap, (_, stride) in windows.items()}
    filters = (axis for axis in stage.axes if axis.name in weights.variables())
    weight = substitute(replace(weights, border="pad"), values)
    filter_ = FlatStage(
        f"{stage.name}.taps", (channel, *taps.values(), *filters), weight
    ).simplified()
    moved = {place: Index.of(place) + Index.of(tap) for tap, (place, _) in windows.items()}
    body = Call("mul", (substitute(phases.write, moved), filter_.write))
    return [phases, filter_, replace(stage, body=body, reduced=(channel, *taps.values()))]
