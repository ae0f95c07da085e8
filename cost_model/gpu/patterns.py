"""What an address pattern costs: sectors and bank conflicts for a warp, and bytes for many."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cost_model.gpu import machine
from tensor_ir.index import Index
from tensor_ir.plan.gpu.access import Access
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import Storage
from tensor_ir.targets.gpu import ACCESS_BYTES, WARP_THREADS
from tilewright_runtime.tensors import DTYPE_BYTES


class WarpAccess(NamedTuple):
    cycles: float  # of the pipe that serves shared memory and L1
    moved_bytes: int  # in whole sectors
    wanted_bytes: int


def slopes_of(address: Index) -> dict[str, float]:
    """On average, for each counter; clamps and remainders count as if they were not there."""
    slopes: dict[str, float] = {}
    for atom, scale in address.terms:
        inner = {atom: 1.0} if isinstance(atom, str) else slopes_of(atom.inner)
        by = 1 if isinstance(atom, str) or atom.op != "div" else atom.by
        for counter, slope in inner.items():
            slopes[counter] = slopes.get(counter, 0) + slope * scale / by
    return slopes


def footprint_bytes(
    slopes: Mapping[str, float],
    trips: Mapping[str, int],
    element_bytes: int,
    unit_bytes: int = machine.SECTOR_BYTES,
) -> float:
    """The whole units that are touched while the counters in `trips` run."""
    levels = [[1.0, 1.0]]  # a stride, and how many of them are covered
    for slope, count in sorted((abs(slopes[c]), trips[c]) for c in slopes if c in trips):
        stride, covered = levels[-1]
        if slope <= max(stride * covered, unit_bytes / element_bytes):
            levels[-1][1] += slope / stride * (count - 1)
        else:
            levels.append([slope, count])
    units = math.ceil(levels[0][1] * element_bytes / unit_bytes)
    return units * unit_bytes * math.prod(count for _, count in levels[1:])


def warp_access(tile: Tile, access: Access, slopes: Mapping[str, float]) -> WarpAccess:
    """One instruction of the first warp."""
    size = DTYPE_BYTES[access.buffer.dtype]
    digits = tuple(
        (digit.stride, digit.radix, slopes.get(digit.counter, 0) * size)
        for digit in tile.spread
        if digit.stride < WARP_THREADS
    )
    is_shared = access.buffer.storage is Storage.LOCAL
    return _warp_access(digits, access.width * size, is_shared, access.buffer.swizzle * size)


@functools.lru_cache(maxsize=8192)
def _warp_access(
    digits: tuple[tuple[int, int, float], ...],
    width_bytes: int,
    is_shared: bool,
    swizzle_bytes: int,
) -> WarpAccess:
    starts = {
        int(sum(lane // stride % radix * slope for stride, radix, slope in digits))
        for lane in range(WARP_THREADS)
    }
    wanted = len(starts) * width_bytes
    if is_shared:
        cycles = max(bank_cycles(starts, width_bytes, swizzle_bytes), width_bytes // 8)
        return WarpAccess(cycles, wanted, wanted)
    sectors = len({start // machine.SECTOR_BYTES for start in starts})
    lines = len({start // machine.LINE_BYTES for start in starts})
    return WarpAccess(max(lines, width_bytes // 8), sectors * machine.SECTOR_BYTES, wanted)


def bank_cycles(starts: Iterable[int], width_bytes: int, swizzle_bytes: int) -> int:
    """The most words that one bank of shared memory has to serve."""
    if swizzle_bytes:
        starts = (start ^ (start // swizzle_bytes % 8 * ACCESS_BYTES) for start in starts)
    words = {(start + at) // 4 for start in starts for at in range(0, width_bytes, 4)}
    return max(Counter(word % machine.BANKS for word in words).values())
