"""Spreads a run's candidates over equal workers. Any of them may vanish at any moment."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import KilledWorker

from measure.breakdown import doing
from measure.fleet.station import Brief
from measure.measuring import Latencies, Measuring, Stop
from tensor_ir.errors import NoWorkerError, TilewrightError, TuningError
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tensor_ir.trial import Roofline, Status, Trial, leaders

_BACKLOG = 2  # orders at one worker, so that it does not idle while the next one travels
_HALF_BATCH = 9
_POLL_S, _FETCH_S = 0.2, 10.0
_PATIENCE_S = 5.0  # how long a run waits with no worker at all
_TRAVEL_S = 5.0  # beyond a deadline, for the finals: an abandoned order may be ahead of them
_MOST_LOSSES = 3  # once this many workers are lost with an order, its candidates count as crashed
_LOST = object()


@dataclass(eq=False)
class _Order:
    """Schedules for one worker to measure. `losses` counts the workers that were lost with them."""

    schedules: list[Schedule]
    worker: str = ""
    future: Any = None
    losses: int = 0


class FleetMeasurer(Measuring):
    """A measurer that sends orders to workers, and sends a lost worker's orders to another.

    `workers` gives the names of those that are present. `submit` calls a method of a worker's
    station and gives a future, or None if that worker has gone.
    """

    def __init__(
        self, task: Task, workers: Callable[[], list[str]], submit: Callable[..., Any]
    ) -> None:
        self._program, self._target = task.workload.program, task.target
        self._workers, self._submit = workers, submit
        self._queued: deque[_Order] = deque()
        self._sent: list[_Order] = []
        self._begun: set[Schedule] = set()
        self._leaders: list[Trial] = []
        self._known_code: set[str] = set()
        self._finals_worker = ""  # the worker that last answered; finalists all race there
        self._news, self._had_workers_at = threading.Event(), time.monotonic()

    @property
    def width(self) -> int:
        return max(1, len(self._workers()))

    @property
    def outstanding(self) -> int:
        return sum(len(order.schedules) for order in (*self._queued, *self._sent))

    @property
    def head_start(self) -> int:
        return _HALF_BATCH * self.width

    def load(self, program: Program) -> None:
        self.stop()
        self._program, self._leaders, self._known_code = program, [], set()

    def remember(self, trials: Iterable[Trial]) -> None:
        trials = list(trials)
        self._known_code.update(trial.code_key for trial in trials)
        self._leaders = leaders([*self._leaders, *trials])

    def start(self) -> None:
        """Does nothing, since each worker computes the reference with its first order."""

    def stop(self) -> None:
        """Forgets all orders. Dask drops one whose future nobody holds, so no late answer comes."""
        self._queued, self._sent, self._begun = deque(), [], set()

    def begin(self, schedules: Sequence[Schedule]) -> None:
        self._begun.update(schedules)
        parts = min(self.width, len(schedules))
        self._queued += (_Order(list(schedules[part::parts])) for part in range(parts))
        self._hand_out()

    def timing_batches(
        self, schedules: Sequence[Schedule], deadline: float, enough: float = math.inf
    ) -> Iterator[list[Trial]]:
        """Yields trials as the workers send them.

        It returns while each worker may still have one order, so that they work while the search
        does.
        """
        self.begin([schedule for schedule in schedules if schedule not in self._begun])
        self._begun.clear()
        while time.monotonic() < deadline:
            self._news.clear()
            if self._leaders and time.monotonic() >= enough:
                self._queued.clear()
            if trials := [trial for order in list(self._sent) for trial in self._collect(order)]:
                self.remember(trials)
                self._hand_out()
                yield trials
            may_stay = self.width if schedules and self._leaders else 0
            if not self._queued and len(self._sent) <= may_stay:
                return
            self._hand_out()
            with doing("workers"):
                self._news.wait(_POLL_S)
        if not schedules:
            self.stop()

    def race(
        self, schedules: Sequence[Schedule], seconds: float, deadline: float
    ) -> dict[Schedule, list[float]]:
        return dict(
            self._ask_finals_worker(deadline + _TRAVEL_S, "race", list(schedules), seconds) or {}
        )

    def sweep(self, stops: Sequence[Stop], seconds: float, deadline: float) -> list[Latencies]:
        left_s = deadline - time.monotonic()
        found = self._ask_finals_worker(deadline + _TRAVEL_S, "sweep", list(stops), seconds, left_s)
        return list(found or [])

    def roofline(self, deadline: float) -> Roofline | None:
        roofline: Roofline | None = self._ask_finals_worker(deadline, "roofline")
        return roofline

    def _present(self) -> list[str]:
        """Gives the present workers. A long time without any raises NoWorkerError."""
        if workers := self._workers():
            self._had_workers_at = time.monotonic()
        elif time.monotonic() > self._had_workers_at + _PATIENCE_S:
            raise NoWorkerError(
                f"every worker for {self._target} has left; the trials so far are stored"
            )
        return workers

    def _send(self, worker: str, method: str, *arguments: object) -> Any:
        """Calls a worker's station with the run's brief, and gives the future or None."""
        brief = Brief(self._program, self._target, self._leaders, frozenset(self._known_code))
        if (future := self._submit(worker, method, brief, *arguments)) is not None:
            news = self._news
            future.add_done_callback(lambda _: news.set())
        return future

    def _hand_out(self) -> None:
        """Sends queued orders to the least busy workers, until each has a full backlog."""
        load = Counter(order.worker for order in self._sent)
        workers = self._present()
        while (
            self._queued
            and workers
            and load[idlest := min(workers, key=load.__getitem__)] < _BACKLOG
        ):
            order = self._queued.popleft()
            order.worker, order.future = idlest, self._send(idlest, "measure", order.schedules)
            self._sent.append(order)
            load[idlest] += 1

    def _answer(self, worker: str, future: Any) -> Any:
        """Gives a worker's answer in a list of one, None if it is yet to come, or else `_LOST`."""
        if future is None or worker not in self._workers():
            return _LOST
        if not future.done():
            return None
        try:
            with suppress(CancelledError, KilledWorker, TimeoutError, ConnectionError):
                return [future.result(_FETCH_S)]
        except TilewrightError:
            raise
        except Exception as error:
            raise TuningError(f"worker {worker} failed: {type(error).__name__}: {error}") from None
        return _LOST

    def _collect(self, order: _Order) -> list[Trial]:
        """Gives an order's trials if it has ended, and queues again the schedules that got none."""
        if (answer := self._answer(order.worker, order.future)) is None:
            return []
        self._sent.remove(order)
        if answer is not _LOST:
            self._finals_worker, trials = order.worker, list(answer[0])
        elif order.losses + 1 < _MOST_LOSSES:
            trials = []
        else:
            detail = f"{_MOST_LOSSES} workers were lost while they had it"
            trials = [
                Trial(schedule, Status.CRASHED, detail=detail) for schedule in order.schedules
            ]
        done = {trial.schedule for trial in trials}
        if rest := [schedule for schedule in order.schedules if schedule not in done]:
            losses = order.losses + 1 if answer is _LOST else order.losses
            self._queued.appendleft(_Order(rest, losses=losses))
        return trials

    def _ask_finals_worker(self, deadline: float, method: str, *arguments: object) -> Any:
        """Calls the worker that runs the finals, or another if that is lost, and awaits the answer.

        It gives None if the deadline passes first.
        """
        future = None
        while time.monotonic() < deadline:
            self._news.clear()
            if future is None and (workers := self._present()):
                self._finals_worker = (
                    self._finals_worker if self._finals_worker in workers else workers[0]
                )
                future = self._send(self._finals_worker, method, *arguments)
            answer = self._answer(self._finals_worker, future)
            if answer is _LOST:
                future = None
            elif answer is not None:
                return answer[0]
            self._news.wait(_POLL_S)
        return None
