"""Carries out the orders that a worker receives."""

import math
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from distributed import get_worker

from measure.measurer import Measurer
from measure.measuring import Latencies, Stop
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.trial import Roofline, Trial

_ORDER_S = 4.0  # after this long an order returns what it has, so little is lost with a worker
_IDLE_S = 120.0  # a station idle this long ends its children, which hold a program's tensors


class Brief(NamedTuple):
    """All that a worker must know of a run. It comes with every order, so each stands alone."""

    program: Program
    target: BaseTarget
    leaders: Sequence[Trial]
    known_code: frozenset[str]


class Station:
    """The part of a worker that measures. It keeps its measurer's children from one order to the next."""

    def __init__(
        self, hardware: BaseTarget, new_measurer: Callable[[Program, Any], Measurer]
    ) -> None:
        self.hardware, self._new_measurer = hardware, new_measurer
        self._open: tuple[BaseTarget, Measurer] | None = None
        self._lock, self._used_at = threading.Lock(), 0.0

    def measure(self, brief: Brief, schedules: Sequence[Schedule]) -> list[Trial]:
        """Gives the trials of as many schedules as fit in an order's time, and at least one."""
        with self._briefed(brief) as measurer:
            measurer.begin(schedules[: measurer.head_start])
            measurer.await_reference()
            trials = list(measurer.measure(schedules, math.inf, time.monotonic() + _ORDER_S))
            return trials or list(measurer.measure(schedules[:1], math.inf))

    def race(
        self, brief: Brief, schedules: Sequence[Schedule], seconds: float
    ) -> dict[Schedule, list[float]]:
        with self._briefed(brief) as measurer:
            return measurer.race(schedules, seconds, math.inf)

    def sweep(
        self, brief: Brief, stops: Sequence[Stop], seconds: float, left_s: float
    ) -> list[Latencies]:
        with self._briefed(brief) as measurer:
            return measurer.sweep(stops, seconds, time.monotonic() + left_s)

    def roofline(self, brief: Brief) -> Roofline | None:
        with self._briefed(brief) as measurer:
            return measurer.roofline(math.inf)

    def rest(self) -> None:
        """Ends the children after a long idle time. Call it now and then; it never waits."""
        if self._lock.acquire(blocking=False):
            if time.monotonic() > self._used_at + _IDLE_S:
                self._close()
            self._lock.release()

    @contextmanager
    def _briefed(self, brief: Brief) -> Iterator[Measurer]:
        """Yields a measurer that is set up for the brief and holds the machine lock."""
        with self._lock:
            if self._open is None or self._open[0] != brief.target:
                self._close()
                self._open = brief.target, self._new_measurer(brief.program, brief.target)
            measurer = self._open[1]
            try:
                measurer.load(brief.program)
                measurer.remember(brief.leaders, brief.known_code)
                with measurer.turn():
                    measurer.start()
                    yield measurer
            except BaseException:
                self._close()
                raise
            finally:
                self._used_at = time.monotonic()

    def _close(self) -> None:
        if self._open:
            self._open[1].stop()
        self._open = None


def at_station(method: str, arguments: bytes) -> Any:
    """Calls a method of this worker's station. It is the one function that Dask runs.

    The arguments come pickled, or Dask would search them for tasks.
    """
    return getattr(get_worker().extensions["station"], method)(*pickle.loads(arguments))
