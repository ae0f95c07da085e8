"""Finds an OpenMP runtime for parallel loops. Kernels need only `GOMP_parallel`, which all have."""

import ctypes
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# A library that is already loaded under one of these names is reused, so that our kernels and
# PyTorch's share one pool of threads and do not spin against each other.
_NAMES = (
    "libgomp.so.1",
    "libomp.so.5",
    "libomp.so",
    "libomp.dylib",
    "/opt/homebrew/opt/libomp/lib/libomp.dylib",
    "/usr/local/opt/libomp/lib/libomp.dylib",
)
_FLAGS_FIELD = 6  # of /proc/self/stat, counted from the one after the command's name
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


class OpenMP(NamedTuple):
    name: str
    start_team: int  # addresses
    thread_number: int

    def is_inherited(self) -> bool:
        """Whether this process was forked from one that may have started this library's threads.

        They do not survive a fork, and GNU's runtime would wait for them for ever. The fork may have
        come before Tilewright was imported, so this asks the system. LLVM's runtime, which macOS
        uses, starts afresh in a child by itself.
        """
        if sys.platform != "linux":
            return False
        try:
            flags = int(
                Path("/proc/self/stat").read_text().rpartition(")")[2].split()[_FLAGS_FIELD]
            )
        except OSError:
            return False
        if not flags & _FORKED_WITHOUT_EXEC:
            return False
        try:
            own = psutil.Process()
            parent = psutil.Process(own.ppid())
            if parent.exe() != own.exe():  # an orphan, whose true parent is gone
                return True
            return _mapping_at(parent.pid, self.start_team) == _mapping_at(own.pid, self.start_team)
        except (OSError, psutil.Error):
            return True


def _mapping_at(pid: int, address: int) -> list[bytes] | None:
    """The range, file offset, device and inode of what a process has mapped at an address."""
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, _, *file = line.split()[:5]
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return [span, *file]
    return None


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def find_openmp() -> OpenMP | None:
    for name in _candidates():
        try:
            library = ctypes.CDLL(name)
            functions = library.GOMP_parallel, library.omp_get_thread_num
        except (OSError, AttributeError):
            continue
        return OpenMP(name, *map(function_address, functions))
    return None


def _candidates() -> Iterator[str]:
    yield from _NAMES
    # A machine with no compiler may have no libgomp, but XGBoost's Linux wheels carry one.
    spec = importlib.util.find_spec("xgboost")
    if spec and spec.origin:
        yield from map(str, sorted(Path(spec.origin).parent.parent.glob("xgboost*.libs/libgomp*")))
