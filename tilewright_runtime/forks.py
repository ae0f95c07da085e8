"""Makes a fork wait until other threads have finished looking up or compiling a kernel.

A forked child has only the thread that forked. Whatever the others held stays locked there for good:
LLVM, SQLite, or a module that was half imported.
"""

import contextlib
import logging  # noqa: F401  Hooks run newest first, and ours must wait before logging takes its lock.
import os
import threading
import time
from collections.abc import Iterator

# After this long a fork goes ahead, in case the other thread is waiting for the one that forks.
_LONGEST_WAIT_S = 60.0

_entrance = threading.RLock()  # held through a fork, so that no new work starts
_working: dict[int, threading.Lock] = {}  # by thread, and held until its work ends


@contextlib.contextmanager
def postponing_forks() -> Iterator[None]:
    """Makes a fork in any other thread wait until this block ends.

    It is meant for work of a few seconds at most. Several threads may be inside at once, and it
    nests.
    """
    thread = threading.get_ident()
    if thread in _working:
        yield
        return
    unfinished = threading.Lock()
    with unfinished:
        try:
            with _entrance:
                _working[thread] = unfinished
            yield
        finally:
            _working.pop(thread, None)


def _wait_for_other_threads() -> None:
    """Stops new work from starting before a fork, and waits for the work that has started."""
    _entrance.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT_S
    for thread, unfinished in _working.copy().items():
        left_s = max(0.0, deadline - time.monotonic())
        if thread != threading.get_ident() and unfinished.acquire(timeout=left_s):
            unfinished.release()


def _forget_other_threads() -> None:
    """Drops, in a forked child, the records of threads that did not survive the fork."""
    for thread in _working.keys() - {threading.get_ident()}:
        del _working[thread]
    _entrance.release()


os.register_at_fork(
    before=_wait_for_other_threads,
    after_in_parent=_entrance.release,
    after_in_child=_forget_other_threads,
)
