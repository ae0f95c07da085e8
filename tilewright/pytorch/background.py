"""Compiles in a forked copy of this process, while PyTorch goes on serving calls here.

A thread would hold the interpreter's lock, and every one of eager's operators would wait for it. A
fork also has the captured graph and its weights without their being sent. As in a `DataLoader`'s
workers, PyTorch runs on one thread there.
"""

import atexit
import os
import pickle
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from traceback import format_exception
from typing import IO, Any, NoReturn

IS_POSSIBLE = sys.platform == "linux"  # elsewhere the system's own libraries do not survive a fork
_MOST_AT_ONCE = 2
_LONGEST_BUILD_S = 1800
_NICENESS = 10

_running: set["Build"] = set()
_is_building = False  # in this very process


class Build:
    """A build calls `work` in a child. Another thread then calls `finish` with its result or its error."""

    def __init__(self, work: Callable[[], Any], finish: Callable[[Any], object]) -> None:
        """Raises OSError if the system gives no child."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
            file = tempfile.TemporaryFile()  # noqa: SIM115  The waiting thread closes it.
            if (pid := os.fork()) == 0:
                _serve(work, file)
        self._pid = pid
        self._waiter = threading.Thread(target=self._collect, args=(file, finish), daemon=True)
        _running.add(self)
        self._waiter.start()

    @property
    def is_running(self) -> bool:
        return self in _running

    def wait(self) -> None:
        self._waiter.join()

    def stop(self) -> None:
        """Ends the child, and the processes that it has started."""
        for kill in (os.killpg, os.kill):  # it may not have a group of its own yet
            with suppress(ProcessLookupError):
                kill(self._pid, signal.SIGKILL)

    def _collect(self, file: IO[bytes], finish: Callable[[Any], object]) -> None:
        try:
            with file:
                with suppress(ChildProcessError):  # the program collects all its children itself
                    os.waitpid(self._pid, 0)
                file.seek(0)
                try:
                    outcome = pickle.load(file)
                except (EOFError, pickle.UnpicklingError):
                    outcome = ChildProcessError("the process that compiled it ended early")
            finish(outcome)
        finally:
            _running.discard(self)


def _serve(work: Callable[[], Any], file: IO[bytes]) -> NoReturn:
    """Does the child's work, and leaves without running any of the parent's clean-up."""
    global _is_building
    try:
        _is_building = True
        os.setpgid(0, 0)  # so that Ctrl-C is the parent's alone
        os.nice(_NICENESS)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LONGEST_BUILD_S)
        _let_go_of_files(but=file.fileno())
        # A new thread has none of the caller's modes, and no pool of OpenMP threads that are gone.
        done = ThreadPoolExecutor(1).submit(work)
        error = done.exception()
        pickle.dump(
            RuntimeError("".join(format_exception(error))) if error else done.result(), file
        )
        file.flush()
    finally:
        os._exit(0)


def _let_go_of_files(but: int) -> None:
    """Keeps the child from holding the parent's pipes and sockets open. Their numbers stay taken."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for entry in list(Path("/proc/self/fd").iterdir()):
        if (entry.is_fifo() or entry.is_socket()) and int(entry.name) != but:
            os.dup2(nothing, int(entry.name))


def has_room() -> bool:
    """Says whether another build may start now."""
    return len(_running) < _MOST_AT_ONCE


def is_building() -> bool:
    """Says whether this process is a build's child."""
    return _is_building


def wait_for_all() -> None:
    for build in list(_running):
        build.wait()


@atexit.register
def _stop_all() -> None:
    for build in list(_running):
        build.stop()


os.register_at_fork(after_in_child=_running.clear)
