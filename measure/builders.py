"""The children that compile candidates, side by side and while the caller does other work."""

import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait

from measure.breakdown import doing
from measure.building import Built
from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.host_cpu import host_target

_MAX_BUILDERS = 12
_BUILD_TIMEOUT_S = 20.0
_IDLE_POOLS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
_BACKLOG = 3  # requests that one child may have; so few always fit in its socket


class Builders:
    """A pool of children that run a build service, one for each core up to a limit."""

    def __init__(self, service: str, program: Program, target: BaseTarget) -> None:
        self._program, self._target = program, target
        count = min(host_target().cores, _MAX_BUILDERS)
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
        for child in (child for child, sent in self._sent.items() if sent):
            self._stop(child)
        self._program, self._results = program, {}
        self.start()

    def stop(self) -> None:
        for child in self._sent:
            self._stop(child)

    def begin(self, schedules: Sequence[Schedule], known: set[str]) -> None:
        """Starts on schedules that the next `build` will ask for, and returns at once."""
        self._hand_out(deque(schedules), known, _BACKLOG)

    @doing("compile")
    def build(
        self, schedules: Sequence[Schedule], known: set[str], deadline: float
    ) -> list[tuple[Schedule, Built | str]]:
        """Gives each schedule with its code, or with the reason why it has none.

        Code whose key is `known` is not compiled. A schedule that the deadline cuts off is left
        out.
        """
        while time.monotonic() < deadline:
            begun = {*self._results, *(s for sent in self._sent.values() for s in sent)}
            waiting = deque(schedule for schedule in schedules if schedule not in begun)
            self._hand_out(waiting, known, 1)
            if busy := [child for child, sent in self._sent.items() if sent]:
                self._collect(busy, deadline)
            elif not waiting:
                break
        for child in (child for child, sent in self._sent.items() if sent):
            self._stop(child)
        results, self._results = self._results, {}
        return [(schedule, results[schedule]) for schedule in schedules if schedule in results]

    def _hand_out(self, waiting: deque[Schedule], known: set[str], backlog: int) -> None:
        """Deals waiting schedules to the least busy children, until each has `backlog` of them."""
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
        limit = min(deadline, *(self._due[child] for child in busy))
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
