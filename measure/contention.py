"""Tells whether other work competed for the processor while this process was timing.

The evidence is the scheduler's own: how long each thread was ready to run and had to wait. Linux
keeps that in /proc. Where a system does not, no timing counts as disturbed.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_THREADS = Path("/proc/self/task")
_CONTENDED = 0.25  # of the time spent waiting; housekeeping and wake-ups take a few percent
_LEAST_WAIT_S = 0.01  # in a whole timing batch; less is a few time slices, which its medians ignore


class ThreadTimes(NamedTuple):
    """The scheduler's account of one thread: how long it ran, and how long it waited to run."""

    ran_s: float = 0
    waited_s: float = 0
    slices: int = 0  # how often it was given a processor


def thread_times() -> dict[int, ThreadTimes]:
    """Gives the totals so far of each thread of this process, by its id."""
    found = {}
    with suppress(OSError):
        for thread in _THREADS.iterdir():
            with suppress(OSError, ValueError):  # it may just have ended
                ran_ns, waited_ns, slices = map(int, (thread / "schedstat").read_bytes().split())
                found[int(thread.name)] = ThreadTimes(ran_ns / 1e9, waited_ns / 1e9, slices)
    return found


def _gains(before: dict[int, ThreadTimes], after: dict[int, ThreadTimes]) -> dict[int, ThreadTimes]:
    """Gives what was added to each thread's account between two readings."""
    gains = {}
    for thread, new in after.items():
        old = before.get(thread, ThreadTimes())
        gains[thread] = ThreadTimes(
            new.ran_s - old.ran_s, new.waited_s - old.waited_s, new.slices - old.slices
        )
    return gains


class Period:
    """A period is a stretch of work that begins now and is judged as a whole, without its idle time."""

    def __init__(self) -> None:
        self._before = thread_times()

    def is_disturbed(self) -> bool:
        """Tells whether the threads have waited for a processor too much since the period began.

        One waiting thread holds a parallel kernel up, so the worst one decides.
        """
        gains = _gains(self._before, thread_times()).values()
        waited_s = max((gain.waited_s for gain in gains), default=0)
        busy_s = max((gain.ran_s + gain.waited_s for gain in gains), default=0)
        return waited_s > max(_LEAST_WAIT_S, _CONTENDED * busy_s)


class _Lap(NamedTuple):
    """What the scheduler recorded during one lap."""

    seconds: float
    is_caller_disturbed: bool
    others_waited_s: float  # the longest wait of any thread but the one that calls the kernel


class Laps:
    """Laps are short timings in a row, each the median of some samples, which are judged one by one."""

    def __init__(self) -> None:
        self._laps: list[_Lap] = []
        self._before, self._began = thread_times(), time.perf_counter()

    def end_lap(self, samples: int) -> None:
        """Ends a lap in which so many samples were taken, and begins the next."""
        after, now = thread_times(), time.perf_counter()
        gains, seconds = _gains(self._before, after), now - self._began
        caller = gains.pop(threading.get_native_id(), ThreadTimes())
        # Each time that the caller loses its processor spoils one sample, and a median bears a few.
        is_spoiled = caller.waited_s > _CONTENDED * seconds and 2 * caller.slices >= samples
        others_s = max((gain.waited_s for gain in gains.values()), default=0)
        self._laps.append(_Lap(seconds, is_spoiled, others_s))
        self._before, self._began = after, now

    def disturbed(self) -> list[bool]:
        """Tells for each lap whether it was disturbed.

        The scheduler counts a wait only when it ends, so a long one is laid on the laps before it too.
        """
        verdicts, waited_s = [], 0.0
        for lap in reversed(self._laps):
            waited_s = max(waited_s, lap.others_waited_s)
            verdicts.append(lap.is_caller_disturbed or waited_s > _CONTENDED * lap.seconds)
            waited_s -= lap.seconds
        return verdicts[::-1]
