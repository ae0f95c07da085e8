"""The children that compile candidates, side by side and while the caller does other work."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Sequence
from multiprocessing.connection import wait

from measure.breakdown import doing
from measure.building import Built
from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget

_BUILD_TIMEOUT_S = 20.0
_IDLE_POOLS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# A child has at most so many requests, each with at most so many keys of known code, so that they
# always fit in its socket.
_BACKLOG, _MOST_KNOWN = 5, 800


class Builders:
    """A pool of `count` children that run a build service."""

    def __init__(self, service: str, program: Program, target: BaseTarget, count: int) -> None:
        self._program, self._target, self.count = program, target, count
        self._sent: dict[Child, deque[Schedule]] = {
            Child(service, _IDLE_POOLS): deque() for _ in range(count)
        }
        self._due: dict[Child, float] = {}
        self._results: dict[Schedule, Built | str] = {}

    @property
    def capacity(self) -> int:
        """Gives the number of schedules that `begin` can take."""
        return _BACKLOG * len(self._sent)

    def start(self) -> None:
        for child in self._sent:
            child.start()

    def load(self, program: Program) -> None:
        """Drops what was begun, and starts the children."""
        self.drop()
        self._program = program
        self.start()

    def drop(self) -> None:
        """Forgets what was begun, and stops the children that are still at it."""
        for child in self._busy():
            self._stop(child)
        self._results = {}

    def stop(self) -> None:
        for child in self._sent:
            self._stop(child)

    def begin(self, schedules: Iterable[Schedule], known: set[str]) -> None:
        """Starts on schedules that the next `build` will ask for, and returns at once."""
        self._hand_out(self._not_begun(schedules), known, _BACKLOG)

    @doing("compile")
    def build(
        self, schedules: Sequence[Schedule], known: set[str], deadline: float
    ) -> list[tuple[Schedule, Built | str]]:
        """Gives each schedule with its code, or with the reason why it has none.

        Code whose key is `known` need not be compiled. A schedule that the deadline cuts off is left
        out.
        """
        while time.monotonic() < deadline:
            waiting = self._not_begun(schedules)
            self._hand_out(waiting, known, 1)
            if busy := self._busy():
                self._collect(busy, deadline)
            elif not waiting:
                break
        results = self._results
        self.drop()
        return [(schedule, results[schedule]) for schedule in schedules if schedule in results]

    @doing("compile")
    def next_built(
        self, schedules: Iterable[Schedule], known: set[str], deadline: float
    ) -> tuple[Schedule, Built | str] | None:
        """Gives the first of the schedules to be ready, or None at the deadline.

        The children go on with the others meanwhile. All that was begun must be among them.
        """
        while time.monotonic() < deadline:
            self._collect(self._busy(), time.monotonic())
            self.begin(schedules, known)
            for schedule in self._results:
                return schedule, self._results.pop(schedule)
            self._collect(self._busy(), deadline)
        return None

    def _busy(self) -> list[Child]:
        return [child for child, sent in self._sent.items() if sent]

    def _not_begun(self, schedules: Iterable[Schedule]) -> deque[Schedule]:
        begun = {*self._results, *(s for sent in self._sent.values() for s in sent)}
        return deque(schedule for schedule in schedules if schedule not in begun)

    def _hand_out(self, waiting: deque[Schedule], known: set[str], backlog: int) -> None:
        """Deals waiting schedules to the least busy children, until each has `backlog` of them."""
        known = set(itertools.islice(known, _MOST_KNOWN))
        for length in range(backlog):
            for child, sent in self._sent.items():
                if waiting and len(sent) == length:
                    sent.append(waiting.popleft())
                    self._due[child] = time.monotonic() + _BUILD_TIMEOUT_S
                    try:
                        child.send("build", self._program, sent[-1], self._target, known)
                    except ChildDiedError as error:
                        self._fail(child, error)

    def _collect(self, busy: Sequence[Child], deadline: float) -> None:
        """Waits until a child has answered or is overdue, and records the outcome."""
        limit = min([deadline, *(self._due[child] for child in busy)])
        ready = wait([child.connection for child in busy], max(limit - time.monotonic(), 0))
        for child in busy:
            if child.connection not in ready and time.monotonic() < self._due[child]:
                continue
            self._due[child] = time.monotonic() + _BUILD_TIMEOUT_S
            try:
                result = child.receive(0)
            except RequestFailedError as error:
                result = str(error)
            except (ChildDiedError, ChildTimeoutError) as error:
                self._fail(child, error)
                continue
            self._results[self._sent[child].popleft()] = result

    def _fail(self, child: Child, error: Exception) -> None:
        """Stops a child that died or hung, and blames its oldest request.

        Its other requests are handed out again.
        """
        self._results[self._sent[child][0]] = str(error)
        self._stop(child)

    def _stop(self, child: Child) -> None:
        child.stop()
        self._sent[child].clear()
