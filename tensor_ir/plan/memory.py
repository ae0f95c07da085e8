"""Lays buffers out in two arenas: packed constants, and the scratch of one call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensor_ir.plan.nest import Buffer, Memory, Nest, Storage
from tensor_ir.rounding import round_up
from tensor_ir.targets.cpu import CACHE_LINE_BYTES

# Threads get whole pages, so that one's prefetcher does not pull in another's lines.
_PAGE_BYTES = 4096


class _Slot(NamedTuple):
    """The bytes of scratch that a shared buffer holds, until the launch `last_use` has run."""

    start: int
    end: int
    last_use: int


def lay_out(
    launches: Sequence[Nest], buffers: Mapping[str, Buffer], kept: str | None = None
) -> Memory:
    """Gives each buffer that the launches fill an offset, unless it is one of the caller's.

    A shared buffer gives up its place after the last launch that reads it, unless it is `kept` for
    the caller. Each launch's local buffers reuse those of the one before.
    """
    last_use = {
        read.tensor: number
        for number, launch in enumerate(launches)
        for nest in launch.walk()
        for read in nest.reads
    }
    if kept:
        last_use[kept] = len(launches)
    offsets: dict[str, int] = {}
    live: list[_Slot] = []
    packed_bytes = shared_bytes = local_bytes = 0
    for number, launch in enumerate(launches):
        live = [slot for slot in live if slot.last_use >= number]
        local_end = 0
        for nest in launch.walk():
            buffer = buffers[nest.write.tensor]
            size = with_slack(buffer)
            if buffer.storage is Storage.LOCAL:
                offsets[buffer.name], local_end = local_end, local_end + size
            elif buffer.storage is Storage.PACKED:
                offsets[buffer.name], packed_bytes = packed_bytes, packed_bytes + size
            elif buffer.storage is Storage.SHARED:
                offsets[buffer.name] = start = _first_gap(live, size)
                live.append(_Slot(start, start + size, last_use.get(buffer.name, number)))
                shared_bytes = max(shared_bytes, start + size)
        local_bytes = max(local_bytes, local_end)
    return Memory(
        offsets,
        packed_bytes,
        round_up(shared_bytes, _PAGE_BYTES),
        round_up(local_bytes, _PAGE_BYTES),
    )


def with_slack(buffer: Buffer) -> int:
    """Gives a buffer's bytes with a spare line, so that a last, partly used vector can be loaded whole."""
    return round_up(buffer.size_bytes, CACHE_LINE_BYTES) + CACHE_LINE_BYTES


def _first_gap(live: list[_Slot], size: int) -> int:
    """Gives the lowest offset at which `size` bytes are free."""
    position = 0
    for start, end, _ in sorted(live):
        if start - position >= size:
            break
        position = end
    return position
