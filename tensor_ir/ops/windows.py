"""Operators that slide a window over an image: convolutions and pooling.

An image has the dimensions `n, c` and then its pixels'. A tap is one place in the window.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from tensor_ir.expression import Expr, Reduce
from tensor_ir.index import Index
from tensor_ir.ops.formulas import both, is_at_most, is_below, where
from tensor_ir.ops.operands import At, Operand, Scope
from tensor_ir.rounding import ceil_div
from tilewright_runtime.sizes import most


class Side(NamedTuple):
    """A side says how a window moves along one dimension of an image."""

    window: int
    stride: int
    dilation: int
    before: int  # the padding at each end
    after: int

    @property
    def span(self) -> int:
        """Gives the distance that one window covers."""
        return (self.window - 1) * self.dilation + 1

    def source(self, place: Index, tap: Index) -> Index:
        """Gives the pixel that a tap of the window for the output's `place` lies on."""
        return self.stride * place + self.dilation * tap - self.before

    def count_in(self, size: int) -> int:
        """Gives how many whole windows fit into `size` pixels with their padding."""
        return (self.before + size + self.after - self.span) // self.stride + 1

    def reach(self, count: int) -> int:
        """Gives the distance from the start of the first of `count` windows to the end of the last."""
        return (count - 1) * self.stride + self.span

    def leaves(self, size: int, count: int) -> bool:
        """Says whether any of `count` windows reads outside an image of `size` pixels."""
        return self.before != 0 or most(self.reach(count) - size) > 0

    def clipped(self, size: int) -> "Side":
        """Drops the taps that lie beyond the padding even in the first window, and so never count."""
        reachable = ceil_div(self.before + most(size) + self.after, self.dilation)
        return self._replace(window=min(self.window, reachable))

    def overhangs(self, size: int, count: int) -> bool:
        """Says whether the last of `count` windows ends beyond the padding, as `ceil_mode` allows."""
        return most(self.reach(count) - (self.before + size + self.after)) > 0


class Windows(NamedTuple):
    """Windows says where all the windows of a convolution or a pool lie."""

    sides: Sequence[Side]
    counts: Sequence[int]  # the output's size along each side
    # Whether the image is read through `pad`. A named op does so if it is given any padding, and a
    # model only if a window gets there. Keys depend on that difference.
    is_padded: bool

    def sources(self, places: At, taps: At) -> list[Index]:
        """Gives the pixel under one tap of one window, with an index for each side."""
        return [s.source(p, t) for s, p, t in zip(self.sides, places, taps, strict=True)]


def convolution(
    scope: Scope, x: Operand, weights: Operand, windows: Windows, groups: int, at: At
) -> Expr:
    """Builds `sum[c,r,s](pad(X[n,c,y+r-1,x+s-1], 0) * W[f,c,r,s])`, for any rank and geometry.

    Each group of filters reads only its own group of channels.
    """
    image, output_channel, *places = at
    filters, channels_per_group = weights.shape[:2]
    axes, (channel, *taps) = scope.bind(weights.shape[1:])
    source_channel = channel
    if groups > 1:
        source_channel = output_channel // (filters // groups) * channels_per_group + channel
    source = [image, source_channel, *windows.sources(places, taps)]
    pixel = x.read(source, 0 if windows.is_padded else None)
    return Reduce("sum", axes, pixel * weights.read([output_channel, channel, *taps]))


def pool(
    scope: Scope,
    reducer: str,
    x: Operand,
    windows: Windows,
    at: At,
    counts_padding: bool,
    lowest: float = -math.inf,
) -> Expr:
    """Builds `max[r,s](pad(X[n,c,2*y+r-1,2*x+s-1], -inf))`, over the last dimensions of `x`.

    A mean divides by the number of taps that count. Those on the padding count if `counts_padding`
    is set, and those beyond the padding never do. A maximum is padded with `lowest`.
    """
    lead = len(x.shape) - len(windows.sides)
    axes, taps = scope.bind([side.window for side in windows.sides])
    sources = windows.sources(at[lead:], taps)
    fill = lowest if reducer == "max" else 0
    pixel = x.read([*at[:lead], *sources], fill if windows.is_padded else None)
    tests = []
    for side, source, size, count in zip(
        windows.sides, sources, x.shape[lead:], windows.counts, strict=True
    ):
        if counts_padding:
            low, high, may_miss = -side.before, size + side.after, side.overhangs(size, count)
        else:
            low, high, may_miss = 0, size, side.leaves(size, count)
        if may_miss:
            tests += [is_at_most(Index((), low), source), is_below(source, high)]
    if reducer != "mean" or not tests:
        return Reduce(reducer, axes, pixel)
    return Reduce("sum", axes, pixel) / Reduce("sum", axes, where(reduce(both, tests), 1, 0))


@dataclass(frozen=True)
class TransposedConvolution:
    """A transposed convolution multiplies every pixel by every tap, and adds up what meets in an output.

        P[n,f,r,s,y,x] = sum[c](X[n,c,y,x] * W[c,f,r,s])                            `product`
        Y[n,f,y,x] = sum[r,s](pad(P[n,f, 2*r+y%2, 2*s+x%2, y//2-r, x//2-s], 0))     `gather`

    An output sees only every `stride`-th tap, so the second sum runs over those and not over zeros.
    Only finished products are padded: a padded factor would turn an infinity into NaN at outputs that
    do not depend on it. If the windows tile the output exactly, each output is one product, and no
    stage P is needed. No side may have both a stride and a dilation.
    """

    sides: Sequence[Side]
    groups: int = 1

    @property
    def steps(self) -> list[int]:
        """Gives, for each side, the most taps that meet in one output."""
        return [ceil_div(side.window, side.stride) for side in self.sides]

    def tiles_exactly(self, sizes: Sequence[int], counts: Sequence[int]) -> bool:
        """Says whether each of the `counts` outputs lies in the window of just one of `sizes` pixels."""
        return all(
            side.window == side.stride and 0 <= side.before <= size * side.stride - count
            for side, size, count in zip(self.sides, sizes, counts, strict=True)
        )

    def product(self, scope: Scope, x: Operand, weights: Operand, at: At) -> Reduce:
        """Builds one element of P, whose place is image, output channel, taps and pixel."""
        image, output_channel, *rest = at
        taps, pixel = rest[: len(self.sides)], rest[len(self.sides) :]
        channels_per_group, filters_per_group = weights.shape[0] // self.groups, weights.shape[1]
        axes, (channel,) = scope.bind([channels_per_group])
        own_filter = output_channel
        if self.groups > 1:
            channel += output_channel // filters_per_group * channels_per_group
            own_filter %= filters_per_group
        weight = weights.read([channel, scope.simplified(own_filter), *taps])
        return Reduce("sum", axes, x.read([image, channel, *pixel]) * weight)

    def gather(self, scope: Scope, products: Operand, at: At) -> Expr:
        """Builds one element of Y from the stage P."""
        axes, steps = scope.bind(self.steps)
        return Reduce("sum", axes, products.read(self.source(at, steps), 0))

    def source(self, at: At, steps: At) -> list[Index]:
        """Gives the place in P that reaches the output `at`, `steps` strides into the window."""
        taps, pixel = [], []
        for side, place, step in zip(self.sides, at[2:], steps, strict=True):
            uncropped = place + side.before
            distance = side.dilation * step if side.dilation > 1 else step
            taps.append(side.stride * step + uncropped % side.stride)
            pixel.append(uncropped // side.stride - distance)
        return [*at[:2], *taps, *pixel]

    def stored_order(self, is_channels_last: bool) -> list[int]:
        """Gives the order in which P's dimensions lie in memory, to suit the layout of Y."""
        rank = len(self.sides)
        taps, pixel = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
        return [0, *pixel, *taps, 1] if is_channels_last else [0, 1, *taps, *pixel]
