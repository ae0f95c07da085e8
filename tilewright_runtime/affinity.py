"""Finds the processors that this process may use, whatever OpenMP has done to its threads.

With `OMP_PROC_BIND=true` or a similar setting, an OpenMP library pins the thread that loads it to
one core. That thread's affinity mask, which new threads and child processes inherit, then
understates what the process was given. The library still knows the other processors, so this module
asks it.
"""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_FILE = re.compile(r"/.*/lib[gi]?omp[^/\n]*\.so[.\d]*$", re.M)


def allowed_cpus() -> frozenset[int]:
    """Gives the numbers of the processors that this process was given."""
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    if _may_be_bound():
        return _cpus_before_binding()
    return frozenset(os.sched_getaffinity(0))


@contextmanager
def unbound() -> Iterator[None]:
    """Lets this thread use all allowed processors for a while, as when it starts a child process."""
    if not _may_be_bound():
        yield
        return
    bound = os.sched_getaffinity(0)
    with suppress(OSError):  # a container may have lost those processors since
        os.sched_setaffinity(0, allowed_cpus())
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, bound)


def _may_be_bound() -> bool:
    """Says whether the environment asks OpenMP to pin its threads."""
    return hasattr(os, "sched_getaffinity") and any(
        os.environ.get(name, "").strip().lower() not in ("", "false") for name in BINDING_VARIABLES
    )


@functools.cache
def _cpus_before_binding() -> frozenset[int]:
    """Reconstructs the affinity mask that this process had before OpenMP pinned its thread.

    The first answer is kept, so a library that is loaded later changes nothing.
    """
    cpus, count = set(os.sched_getaffinity(0)), 0
    for library in _loaded_openmp_libraries():
        count = max(count, library.omp_get_num_procs())
        for place in range(library.omp_get_num_places()):
            members = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, members)
            cpus.update(members)
    # Where the places leave processors out, only their number is known. The parent has them too.
    with suppress(OSError):
        others = sorted(os.sched_getaffinity(os.getppid()) - cpus)
        others += sorted(set(range(os.cpu_count() or 1)) - cpus - set(others))
        cpus.update(others[: max(0, count - len(cpus))])
    return frozenset(cpus)


def _loaded_openmp_libraries() -> Iterator[ctypes.CDLL]:
    """Yields each OpenMP library that is already in this process.

    There may be several, since PyTorch, XGBoost and scikit-learn each bring their own.
    """
    with suppress(OSError):
        for path in set(_OPENMP_FILE.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))):
            with suppress(OSError):
                library = ctypes.CDLL(path, os.RTLD_NOLOAD)
                if hasattr(library, "omp_get_place_proc_ids"):
                    yield library
