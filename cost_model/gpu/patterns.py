"""Works out what a pattern of addresses costs: a warp's sectors and bank conflicts, and a loop's
bytes.

A slope is how many elements an address moves in one trip of a loop's counter.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cost_model.gpu import machine
from tensor_ir.index import Index, Wrapped
from tensor_ir.plan.gpu.access import Access
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import Storage
from tensor_ir.targets.gpu import ACCESS_BYTES, WARP_THREADS
from tilewright_runtime.sizes import most
from tilewright_runtime.tensors import DTYPE_BYTES

_SWIZZLE_PERIOD = 8  # runs, after which a swizzle repeats; see `Buffer.swizzle`


class WarpAccess(NamedTuple):
    """The cost of one load or store of a whole warp."""

    cycles: float  # of the pipe that serves shared memory and L1
    moved_bytes: int  # in whole sectors
    wanted_bytes: int  # that the threads ask for


def slopes_of(address: Index) -> dict[str, float]:
    """Gives an address's average slope for each counter, at the largest sizes.

    Clamps and remainders are ignored.
    """
    slopes: dict[str, float] = {}
    for atom, scale in address.terms:
        inner = {atom: 1.0} if isinstance(atom, str) else {}
        factor = 1.0
        if isinstance(atom, Wrapped):
            inner, by = slopes_of(atom.inner), max(most(atom.by), 1)
            factor = {"div": 1 / by, "mul": by}.get(atom.op, 1)
        for counter, slope in inner.items():
            slopes[counter] = slopes.get(counter, 0) + slope * scale * factor
    return slopes


def footprint_bytes(
    slopes: Mapping[str, float],
    trips: Mapping[str, int],
    element_bytes: int,
    unit_bytes: int = machine.SECTOR_BYTES,
) -> float:
    """Gives the bytes, in whole units, that are touched while the counters in `trips` run."""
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
    """Gives the cost of one instruction of an access, taking the first warp as typical."""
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
    """Lists the address of each lane, and counts the banks or sectors that they fall in.

    `digits` has the stride, the radix and the slope in bytes of each digit of a thread's number.
    """
    starts = {
        int(sum(lane // stride % radix * slope for stride, radix, slope in digits))
        for lane in range(WARP_THREADS)
    }
    wanted = len(starts) * width_bytes
    least_cycles = width_bytes // machine.LANE_BYTES_PER_CYCLE
    if is_shared:
        cycles = max(bank_cycles(starts, width_bytes, swizzle_bytes), least_cycles)
        return WarpAccess(cycles, wanted, wanted)
    sectors = len({start // machine.SECTOR_BYTES for start in starts})
    lines = len({start // machine.LINE_BYTES for start in starts})
    return WarpAccess(max(lines, least_cycles), sectors * machine.SECTOR_BYTES, wanted)


def bank_cycles(starts: Iterable[int], width_bytes: int, swizzle_bytes: int) -> int:
    """Gives the most words that one bank of shared memory serves for accesses at these bytes."""
    if swizzle_bytes:
        starts = (at ^ (at // swizzle_bytes % _SWIZZLE_PERIOD * ACCESS_BYTES) for at in starts)
    offsets = range(0, width_bytes, machine.BANK_BYTES)
    words = {(start + offset) // machine.BANK_BYTES for start in starts for offset in offsets}
    return max(Counter(word % machine.BANKS for word in words).values())
