"""Plans the arena of a compiled model: one block of memory for all its activations and scratch.

Two buffers may share bytes if no layer needs both. In a chain of layers, two places take turns:

    layer 0 writes a    [ a     ]
    layer 1 writes b    [ a     ][ b   ]
    layer 2 writes c    [ c ]    [ b   ]

A new buffer goes where one was just freed if it fits, since that memory is still in cache. That
can leave gaps which later buffers are too large for. If those waste much, the buffers are placed
again, starting with those of the layer that needs the most memory.
"""

import bisect
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensor_ir.rounding import round_up
from tensor_ir.targets.cpu import CACHE_LINE_BYTES

# So many of the latest gaps count as still in cache. A bound keeps wide models quick to plan.
_RECENT_GAPS = 4
# An arena that could be this much smaller has buffers too large for a core's caches anyway.
_MOST_WASTED_BYTES = 4 * 2**20


class Lifetime(NamedTuple):
    """A buffer's size, and the first and the last layer that need it."""

    size_bytes: int
    first: int
    last: int


class Arena(NamedTuple):
    """The offset in bytes of each buffer, and the size of the block that holds them all."""

    offsets: list[int]
    size_bytes: int


def plan_arena(lifetimes: Sequence[Lifetime]) -> Arena:
    """Places each buffer at the start of a cache line, apart from all whose lifetimes meet its own."""
    aligned = [
        Lifetime(round_up(size_bytes, CACHE_LINE_BYTES), first, last)
        for size_bytes, first, last in lifetimes
    ]
    warm = _in_running_order(aligned)
    needs = _bytes_by_layer(aligned)
    if warm.size_bytes - max(needs) <= _MOST_WASTED_BYTES:
        return warm
    tight = _fullest_first(aligned, np.array(needs))
    return tight if warm.size_bytes - tight.size_bytes > _MOST_WASTED_BYTES else warm


def _bytes_by_layer(lifetimes: Sequence[Lifetime]) -> list[int]:
    """Gives the bytes that are alive while each layer runs. No arena is smaller than the most of them."""
    changes = [0] * (max((lifetime.last for lifetime in lifetimes), default=0) + 2)
    for size_bytes, first, last in lifetimes:
        changes[first] += size_bytes
        changes[last + 1] -= size_bytes
    return list(itertools.accumulate(changes))


def _fullest_first(lifetimes: Sequence[Lifetime], needs: NDArray[np.int64]) -> Arena:
    """Gives each buffer the lowest place that is free all its life.

    The buffers of the layer that `needs` the most bytes choose first, and among them the largest.
    """
    sizes, firsts, lasts = np.array(lifetimes, np.int64).T
    fullest = np.array([needs[first : last + 1].max() for _, first, last in lifetimes])
    starts, is_placed = np.zeros_like(sizes), np.zeros(len(sizes), bool)
    for number in np.lexsort((-sizes, -fullest)):
        meets = is_placed & (firsts <= lasts[number]) & (firsts[number] <= lasts)
        start = 0
        for taken, taken_bytes in sorted(zip(starts[meets], sizes[meets], strict=True)):
            if start + sizes[number] <= taken:
                break
            start = max(start, taken + taken_bytes)
        starts[number], is_placed[number] = start, True
    return Arena(starts.tolist(), int((starts + sizes).max()))


def _in_running_order(lifetimes: Sequence[Lifetime]) -> Arena:
    """Places each buffer when its first layer runs, in a gap that is still in cache if there is one."""
    sizes = [lifetime.size_bytes for lifetime in lifetimes]
    starting, ending = defaultdict(list), defaultdict(list)
    # Large buffers choose first, since small ones fit into what they leave.
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        if sizes[number]:
            starting[lifetimes[number].first].append(number)
            ending[lifetimes[number].last].append(number)
    space, offsets = _FreeSpace(), [0] * len(sizes)
    for layer in sorted(starting.keys() | ending.keys()):
        for number in starting[layer]:
            offsets[number] = space.take(sizes[number])
        for number in reversed(ending[layer]):
            space.release(offsets[number], offsets[number] + sizes[number])
    return Arena(offsets, space.size_bytes)


class _Gap(NamedTuple):
    """A gap is a run of free bytes. Gaps sort by their sizes."""

    size_bytes: int
    start: int
    is_warm_at_end: bool  # whether the part that was freed last is nearer its end than its start

    @property
    def end(self) -> int:
        return self.start + self.size_bytes


class _FreeSpace:
    """Holds the gaps of an arena, which grows when none is large enough. No two gaps touch."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._by_start: OrderedDict[int, _Gap] = OrderedDict()  # the newest last
        self._by_end: dict[int, _Gap] = {}
        self._by_size: list[_Gap] = []

    def take(self, size_bytes: int) -> int:
        """Reserves so many bytes, and gives their offset."""
        gap = self._gap_for(size_bytes)
        if gap is None:
            return self._grow(size_bytes)
        self._remove(gap)
        left_bytes = gap.size_bytes - size_bytes
        if gap.is_warm_at_end:
            self._add(_Gap(left_bytes, gap.start, True))
            return gap.start + left_bytes
        self._add(_Gap(left_bytes, gap.start + size_bytes, False))
        return gap.start

    def release(self, start: int, end: int) -> None:
        """Frees these bytes, and joins them with the gaps on either side."""
        low, high = start, end
        if before := self._by_end.get(start):
            self._remove(before)
            low = before.start
        if after := self._by_start.get(end):
            self._remove(after)
            high = after.end
        self._add(_Gap(high - low, low, is_warm_at_end=high - end < start - low))

    def _gap_for(self, size_bytes: int) -> _Gap | None:
        """Gives the newest of the recent gaps that is large enough, or else the smallest of all."""
        for gap in itertools.islice(reversed(self._by_start.values()), _RECENT_GAPS):
            if gap.size_bytes >= size_bytes:
                return gap
        place = bisect.bisect_left(self._by_size, (size_bytes,))
        return self._by_size[place] if place < len(self._by_size) else None

    def _grow(self, size_bytes: int) -> int:
        """Reserves bytes at the end of the arena, starting in the gap that reaches it if there is one."""
        start = self.size_bytes
        if last := self._by_end.get(start):
            self._remove(last)
            start = last.start
        self.size_bytes = start + size_bytes
        return start

    def _add(self, gap: _Gap) -> None:
        if gap.size_bytes:
            self._by_start[gap.start] = self._by_end[gap.end] = gap
            bisect.insort(self._by_size, gap)

    def _remove(self, gap: _Gap) -> None:
        del self._by_start[gap.start], self._by_end[gap.end]
        del self._by_size[bisect.bisect_left(self._by_size, gap)]
