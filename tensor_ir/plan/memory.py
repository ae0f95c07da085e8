"""Lays buffers out in two arenas: packed constants, and the scratch of one call."""

from collections.abc import Mapping, Sequence

from tensor_ir.plan.nest import Buffer, Memory, Nest, Storage
from tensor_ir.rounding import round_up
from tensor_ir.targets.cpu import CACHE_LINE_BYTES

# Threads get whole pages, so that one's prefetcher does not pull in another's lines.
_PAGE_BYTES = 4096


def lay_out(launches: Sequence[Nest], buffers: Mapping[str, Buffer]) -> Memory:
    """A shared buffer gives up its place after the last launch that reads it."""
    last_use = {
        read.tensor: number
        for number, launch in enumerate(launches)
        for nest in launch.walk()
        for read in nest.reads
    }
    offsets: dict[str, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last use
    packed_bytes = shared_bytes = local_bytes = 0
    for number, launch in enumerate(launches):
        live = [entry for entry in live if entry[2] >= number]
        local_end = 0
        for nest in launch.walk():
            buffer = buffers[nest.write.tensor]
            # One spare line lets the last, partly used vector of a panel be loaded whole.
            size = _rounded(buffer.size_bytes, CACHE_LINE_BYTES) + CACHE_LINE_BYTES
            if buffer.storage is Storage.LOCAL:
                offsets[buffer.name], local_end = local_end, local_end + size
            elif buffer.storage is Storage.PACKED:
                offsets[buffer.name], packed_bytes = packed_bytes, packed_bytes + size
            elif buffer.storage is Storage.SHARED:
                offsets[buffer.name] = start = _first_gap(live, size)
                live.append((start, start + size, last_use.get(buffer.name, number)))
                shared_bytes = max(shared_bytes, start + size)
        local_bytes = max(local_bytes, local_end)
    return Memory(
        offsets,
        packed_bytes,
        _rounded(shared_bytes, _PAGE_BYTES),
        _rounded(local_bytes, _PAGE_BYTES),
    )


def _first_gap(live: list[tuple[int, int, int]], size: int) -> int:
    position = 0
    for start, end, _ in sorted(live):
        if start - position >= size:
            break
        position = end
    return position


def _rounded(size: int, multiple: int) -> int:
    return round_up(size, multiple)
