"""Tells, without reading it, whether memory still holds what a file does.

Checkpoints are often mapped privately, as by safetensors or `torch.load(mmap=True)`. The first write
to a page of such a mapping gives the process its own copy, and Linux says which pages those are.
"""

import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# The bits of a page's entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_ENTRY_BYTES = 8


def is_unwritten_file(address: int, size_bytes: int) -> bool:
    """Says whether the bytes lie in one private mapping of a file, and `is_written` can watch them.

    The caller must have read the first byte, so that its page is in memory.
    """
    try:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            places, permissions = line.split()[:2]
            start, end = (int(place, 16) for place in places.split(b"-"))
            if start <= address and address + size_bytes <= end and permissions.endswith(b"p"):
                is_file = (_page_entries(address, 1) & _OF_FILE).any()
                return bool(is_file) and not is_written(address, size_bytes)
    except OSError:  # this system does not say
        pass
    return False


def is_written(address: int, size_bytes: int) -> bool:
    """Says whether any page under the bytes has become the process's own copy."""
    entries = _page_entries(address, size_bytes)
    return bool(((entries & (_PRESENT | _SWAPPED) != 0) & (entries & _OF_FILE == 0)).any())


def _page_entries(address: int, size_bytes: int) -> NDArray[np.uint64]:
    """Reads the entry in /proc/self/pagemap of each page under the bytes."""
    first, last = address // mmap.PAGESIZE, (address + size_bytes - 1) // mmap.PAGESIZE
    descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
    try:
        entries = os.pread(descriptor, (last + 1 - first) * _ENTRY_BYTES, first * _ENTRY_BYTES)
    finally:
        os.close(descriptor)
    return np.frombuffer(entries, np.uint64)
