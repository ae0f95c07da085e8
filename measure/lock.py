"""The machine lock, which keeps two jobs from timing at once on the CPU, or on one GPU.

It is an `flock` on an empty file in the temporary folder, which all users share. The system frees it
when its holder dies. A holder that is suspended uses no processor, so after a while the others take
turns at a spare lock instead.
"""

import fcntl
import itertools
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tensor_ir.errors import TuningError

logger = logging.getLogger("tilewright")

_PATIENCE_S = 600  # a job holds the lock for one batch, so a longer wait means that it is stuck
_IDLE_HOLDER_S = 10.0  # a shorter pause may be a debugger's or a throttle's, and soon over
_POLL_S, _LOOK_S = 0.005, 0.25  # between attempts, and between looks at who holds the lock
_LOCK_TABLE = Path("/proc/locks")
_SUSPENDED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

# A function that is told what is being waited for, a few times a second, and says whether to go on.
KeepWaiting = Callable[[str], bool]


class _Holder(NamedTuple):
    """The process that holds a lock file."""

    pid: int
    idleness: str | None  # why it cannot be timing anything, if it cannot

    def __str__(self) -> str:
        return f"process {self.pid}" + (f" ({self.idleness})" if self.idleness else "")


_descriptors: set[int] = set()  # of the lock files that this process has open
_passed_over: set[_Holder] = set()  # these have been waited for once, and are not again


def lock_path(resource: str = "cpu") -> Path:
    return Path(tempfile.gettempdir()) / f"tilewright-{resource}.lock"


@contextmanager
def machine_lock(
    timeout_s: float | None = None,
    resource: str = "cpu",
    keep_waiting: KeepWaiting = lambda _: True,
) -> Iterator[bool]:
    """Yields whether the lock was taken before the timeout passed or `keep_waiting` gave up.

    With no timeout, a wait of minutes raises TuningError.
    """
    wait = _Wait(timeout_s, keep_waiting)
    with ExitStack() as held:
        for spare in itertools.count():
            path = lock_path(f"{resource}-spare{spare}" if spare else resource)
            # A waiter holds the queue lock, so the holder cannot take the machine again before it.
            with ExitStack() as queue:
                wait.take(path.with_suffix(".queue"), path, queue)
                is_ours = not wait.is_over and wait.take(path, path, held)
            if is_ours or wait.is_over:
                break
        yield is_ours


class _Wait:
    """One wait for the machine, which may go through several lock files."""

    def __init__(self, timeout_s: float | None, keep_waiting: KeepWaiting) -> None:
        self._started, self._keep_waiting = time.monotonic(), keep_waiting
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._looks = 0
        self.is_over = False  # whether the caller has given up

    def take(self, path: Path, machine_path: Path, stack: ExitStack) -> bool:
        """Locks `path` until the stack closes, and tells whether it did.

        It gives False if the caller gives up, or if the holder is idle and a spare lock should be
        tried.
        """
        began = active_at = looked_at = time.monotonic()
        if _passed_over:
            looked_at = -math.inf
        while not _try_to_lock(path, stack):
            now = time.monotonic()
            if now > looked_at + _LOOK_S:
                looked_at, holders = now, [*filter(None, map(_holder_of, (machine_path, path)))]
                if not (idle := [holder for holder in holders if holder.idleness]):
                    active_at = now
                elif idle[0] in _passed_over or now > active_at + _IDLE_HOLDER_S:
                    _pass_over(idle[0], machine_path)
                    return False
                if now > began + _LOOK_S:
                    self._ask_caller(machine_path, holders[0] if holders else None)
            self.is_over |= now >= self._started + self._timeout_s
            if self.is_over:
                return False
            time.sleep(_POLL_S)
        return True

    def _ask_caller(self, path: Path, holder: _Holder | None) -> None:
        """Tells the caller who holds the lock, and asks whether to go on waiting."""
        awaited = f"the machine lock {path}, which {holder or 'another process'} holds"
        self._looks += 1  # unlike the clock, this stands still while we are suspended ourselves
        if self._timeout_s == math.inf and self._looks * _LOOK_S > _PATIENCE_S:
            raise TuningError(f"gave up after minutes of waiting for {awaited}; end that process")
        self.is_over = not self._keep_waiting(awaited)


def _pass_over(holder: _Holder, path: Path) -> None:
    if holder not in _passed_over:
        _passed_over.add(holder)
        logger.warning("Going on without the machine lock %s, which %s holds.", path, holder)


def _try_to_lock(path: Path, stack: ExitStack) -> bool:
    """Locks `path` until the stack closes if it is free, and tells whether it was.

    It opens the file anew for each attempt, since a cleaner of temporary files may replace it.
    """
    try:
        with ExitStack() as attempt:
            descriptor = _open(path)
            _descriptors.add(descriptor)
            attempt.callback(_release, descriptor, os.getpid())
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.enter_context(attempt.pop_all())
    except BlockingIOError:
        return False
    except OSError as error:
        raise TuningError(
            f"cannot use the machine lock {path}: {error.strerror}; set TMPDIR"
        ) from None
    return True


def _open(path: Path) -> int:
    """Opens the shared file, or a file of this user's if another user's cannot even be read."""
    try:
        return _open_or_create(path)
    except OSError:
        return _open_or_create(path.with_stem(f"{path.stem}-user{os.getuid()}"))


def _open_or_create(path: Path) -> int:
    # Linux refuses to open another user's file in /tmp with a plain O_CREAT, whatever its mode.
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):  # some file systems have no modes
            os.fchmod(descriptor, 0o666)
        return descriptor
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(path, os.O_RDWR | flags)
    except PermissionError:  # only NFS needs a file to be writable to lock it
        return os.open(path, os.O_RDONLY | flags)


def _release(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        _descriptors.discard(descriptor)
        with suppress(OSError):  # closing alone would leave it locked while any copy is open
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _close_inherited() -> None:
    """Closes a forked child's lock files, or it would keep the lock after its parent has died."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited)


def _holder_of(path: Path) -> _Holder | None:
    """Gives the process that locked the file, where the system tells it, as Linux does."""
    try:
        inode, table = path.stat().st_ino, _LOCK_TABLE.read_text()
    except OSError:
        return None
    for line in table.splitlines():
        match line.split():  # such as "2: FLOCK ADVISORY WRITE 7678 fe:00:15089665 0 EOF"
            case [_, "FLOCK", _, _, pid, file, *_] if file.endswith(f":{inode}") and int(pid) > 0:
                return _Holder(int(pid), _idleness(int(pid)))
    return None


def _idleness(pid: int) -> str | None:
    """Gives the reason why a process cannot be timing anything, or None if it may be."""
    ended = "ended, but a child of it keeps the file open"
    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        return None if psutil.pid_exists(pid) else ended
    if status == psutil.STATUS_ZOMBIE:
        return ended
    return "suspended" if status in _SUSPENDED else None
