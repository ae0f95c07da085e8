"""Gives back the memory that starting LLVM takes, for a process that only links a saved model.

Importing llvmlite runs the constructors of all of LLVM, which maps about 25 MB of its code. Linking
needs little of that, and Linux maps again whatever is needed later.
"""

import ctypes
import functools
import mmap
from pathlib import Path

from llvmlite.utils import get_library_name

from tilewright_runtime.machine import read_system_file

_MAPS = Path("/proc/self/maps")


@functools.cache
def release_llvm_code() -> None:
    """Unmaps the pages of LLVM's code, once. They are never written, so nothing is lost."""
    for line in read_system_file(_MAPS).splitlines():
        addresses, permissions, *_ = line.split()
        if permissions == "r-xp" and line.endswith(get_library_name()):
            start, end = (int(address, 16) for address in addresses.split("-"))
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )
