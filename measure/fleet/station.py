"""What a worker does with its orders."""

import math
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from distributed import get_worker

from measure.measurer import Measurer
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.trial import Roofline, Trial

_ORDER_S = 4.0  # it then hands back what it has, so that little is lost with a worker
_IDLE_S = 120.0  # until it ends its children, which hold the last program's tensors


class Brief(NamedTuple):
    """All that a worker must know of a run. It keeps nothing from one order that the next relies on."""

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
        """The first of them, at least."""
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

    def roofline(self, brief: Brief) -> Roofline | None:
        with self._briefed(brief) as measurer:
            return measurer.roofline(math.inf)

    def rest(self) -> None:
        """Call it now and then. It never waits."""
        if self._lock.acquire(blocking=False):
            if time.monotonic() > self._used_at + _IDLE_S:
                self._close()
            self._lock.release()

    @contextmanager
    def _briefed(self, brief: Brief) -> Iterator[Measurer]:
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
    """The one function that Dask runs. The arguments come pickled, or Dask would search them for tasks."""
    return getattr(get_worker().extensions["station"], method)(*pickle.loads(arguments))
