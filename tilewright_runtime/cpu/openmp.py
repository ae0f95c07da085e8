"""Finds an OpenMP library for parallel loops.

Kernels need only `GOMP_parallel` and `omp_get_thread_num`, which GNU's and LLVM's both have.
"""

import ctypes
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
    """An OpenMP library that is loaded into this process."""

    name: str
    start_team: int  # the address of GOMP_parallel
    thread_number: int  # the address of omp_get_thread_num

    def is_inherited(self) -> bool:
        """Says whether this process was forked from one that may have started this library's threads.

        They do not survive a fork, and GNU's runtime would wait for them for ever. The fork may
        have come before Tilewright was imported, so this asks the system. LLVM's runtime, which
        macOS uses, starts afresh in a child by itself.
        """
        if sys.platform != "linux" or not _was_forked_without_exec():
            return False
        import psutil  # here, since a process that only runs a saved model can do without its memory

        try:
            own = psutil.Process()
            parent = psutil.Process(own.ppid())
            if parent.exe() != own.exe():  # an orphan, whose true parent is gone
                return True
            return _mapping_at(parent.pid, self.start_team) == _mapping_at(own.pid, self.start_team)
        except (OSError, psutil.Error):
            return True


def _was_forked_without_exec() -> bool:
    try:
        status = Path("/proc/self/stat").read_text()
    except OSError:
        return False
    fields = status.rpartition(")")[2].split()  # the command's name is in brackets
    return bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)


def _mapping_at(pid: int, address: int) -> list[bytes] | None:
    """Gives the range, file offset, device and inode of what a process has mapped at an address."""
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, _, *file = line.split()[:5]
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return [span, *file]
    return None


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def find_openmp() -> OpenMP | None:
    """Loads the first OpenMP library that has the functions that we need, if there is one."""
    for name in _library_names():
        try:
            library = ctypes.CDLL(name)
            functions = library.GOMP_parallel, library.omp_get_thread_num
        except (OSError, AttributeError):
            continue
        return OpenMP(name, *map(function_address, functions))
    return None


def _library_names() -> Iterator[str]:
    """Yields the names and paths under which an OpenMP library may be found, the preferred first."""
    yield from _NAMES
    # A machine with no compiler may have no libgomp, but XGBoost's Linux wheels carry one.
    spec = importlib.util.find_spec("xgboost")
    if spec and spec.origin:
        yield from map(str, sorted(Path(spec.origin).parent.parent.glob("xgboost*.libs/libgomp*")))
