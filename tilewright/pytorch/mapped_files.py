"""Tells, without reading it, whether memory still holds what a file does.

Checkpoints are often mapped privately, as by safetensors or `torch.load(mmap=True)`. The first write
to a page of such a mapping gives the process its own copy, and Linux says which pages those are.
"""

import mmap
import os
import resource
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilewright.pytorch.tensors import memory_at
from tilewright_runtime.caching import cached_property

# The bits of a page's entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_ENTRY_BYTES = 8


class Mappings:
    """This process's private mappings, as they were when they were first asked about."""

    @cached_property
    def _ranges(self) -> list[range]:
        lines = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        private = (places for places, permissions, *_ in lines if permissions.endswith(b"p"))
        return [range(*(int(place, 16) for place in places.split(b"-"))) for places in private]

    def is_unwritten_file(self, address: int, size_bytes: int) -> bool:
        """Says whether the bytes lie in one private mapping of a file, and `is_written` can watch them."""
        try:
            if not any(address in one and address + size_bytes - 1 in one for one in self._ranges):
                return False
            bytes(memory_at(address, 1))  # only a page that is in memory says where it is from
            is_file = (_page_entries([(address, 1)]) & _OF_FILE).any()
            return bool(is_file) and not is_written([(address, size_bytes)])
        except OSError:  # this system does not say
            return False


def fault_count() -> int:
    """Counts this process's page faults. While that stays the same, no page has become its own copy."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def is_written(spans: Sequence[tuple[int, int]]) -> bool:
    """Says whether any page under some spans has become the process's own copy.

    A span is an address and a count of bytes.
    """
    entries = _page_entries(spans)
    return bool(((entries & (_PRESENT | _SWAPPED) != 0) & (entries & _OF_FILE == 0)).any())


def _page_entries(spans: Sequence[tuple[int, int]]) -> NDArray[np.uint64]:
    """Reads the entry in /proc/self/pagemap of each page under the spans."""
    descriptor, parts = os.open("/proc/self/pagemap", os.O_RDONLY), []
    try:
        for address, size_bytes in spans:
            first, last = address // mmap.PAGESIZE, (address + size_bytes - 1) // mmap.PAGESIZE
            parts.append(
                os.pread(descriptor, (last + 1 - first) * _ENTRY_BYTES, first * _ENTRY_BYTES)
            )
    finally:
        os.close(descriptor)
    return np.frombuffer(b"".join(parts), np.uint64)
