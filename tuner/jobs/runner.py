"""Takes jobs from the queue: one at a time for each group of equal workers."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from db.claims import LEASE_S, Claim, ClaimLostError, claim_next
from db.connection import Database
from db.results import Results
from db.workers import SeenWorker, announce
from measure.measuring import Site
from tensor_ir.errors import DatabaseError, DatabaseUnavailableError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.matching import Wanted, first_served, served_as
from tuner.jobs.execution import Execution
from tuner.training.refreshing import refresh_if_due

logger = logging.getLogger("tilewright")

_POLL_S = 0.15
_RETRY_S = 2.0  # between attempts while the database is away


def by_size(workers: dict[str, BaseTarget]) -> list[BaseTarget]:
    """Gives each distinct hardware of the workers, that with the most workers first."""
    return [hardware for hardware, _ in Counter(workers.values()).most_common()]


class Runner:
    """Claims jobs for the free hardware of a site, and runs each in a thread."""

    def __init__(self, database: Database, site: Site, lease_s: float = LEASE_S) -> None:
        self._database, self._site, self._lease_s = database, site, lease_s
        self._running: dict[BaseTarget, tuple[Execution, threading.Thread]] = {}
        self._announced: list[SeenWorker] = []
        self._announced_at = 0.0
        self._is_leaving = threading.Event()
        self._cut_short: list[Claim] = []  # by the database, and not yet handed back

    def run(self) -> None:
        """Starts jobs and announces the workers, until `leave` is called."""
        while not self._is_leaving.is_set():
            try:
                if not self.start_next_job():
                    self._is_leaving.wait(_POLL_S)
                self._announce()
            except DatabaseError as error:
                logger.warning("The job runner waits for its database: %s", error)
                self._is_leaving.wait(_RETRY_S)

    def start_next_job(self) -> threading.Thread | None:
        """Starts the most urgent job that free hardware can serve, and gives its thread or None."""
        self._hand_back()  # first, or a lease that ran out meanwhile would count as a death
        self._running = {key: own for key, own in self._running.items() if own[1].is_alive()}
        present = by_size(self._site.workers())
        free = [hardware for hardware in present if hardware not in self._running]
        if self._site.is_one_machine and self._running:
            free = []
        claim = claim_next(self._database, partial(first_served, hardware=free), self._lease_s)
        if claim is None:
            return None
        hardware = next(one for one in free if served_as(claim.target, one))
        held = present if self._site.is_one_machine else [hardware]

        def competes(wanted: Wanted) -> bool:
            return first_served(wanted, held) is not None

        new_measurer = partial(self._site.measurer, hardware=hardware)
        execution = Execution(self._database, claim, new_measurer, competes)
        thread = threading.Thread(target=self._execute, args=[execution], daemon=True)
        self._running[hardware] = execution, thread
        thread.start()
        return thread

    def leave(self) -> None:
        """Hands its jobs back, so that they need not wait for their leases. End the process next."""
        self._is_leaving.set()
        for execution, _ in list(self._running.values()):
            with suppress(ClaimLostError, DatabaseError):
                execution.claim.release(execution.spent_s)

    def _execute(self, execution: Execution) -> None:
        """Runs a job, and then retrains the cost model if that is due."""
        execution.run()
        if not execution.claim.is_left:
            self._cut_short.append(execution.claim)
            self._is_leaving.wait(_RETRY_S)  # its hardware stays taken, so the job cannot spin
            return
        with suppress(DatabaseError):
            refresh_if_due(Results(self._database).learning, execution.claim.target.kind)

    def _hand_back(self) -> None:
        """Queues again the jobs that the database cut short.

        It raises DatabaseUnavailableError for as long as the database is away.
        """
        while self._cut_short:
            try:
                self._cut_short[0].hand_back()
            except DatabaseUnavailableError:
                raise
            except DatabaseError as error:
                logger.warning("Job %s is left to its lease: %s", self._cut_short[0].job_id, error)
            del self._cut_short[0]

    def _announce(self) -> None:
        """Lists the workers in the database, when they change and well before the list expires."""
        jobs = {hardware: own[0].claim.job_id for hardware, own in self._running.items()}
        workers = self._site.workers().items()
        seen = [SeenWorker(name, hardware, jobs.get(hardware)) for name, hardware in workers]
        if seen != self._announced or time.monotonic() > self._announced_at + self._lease_s / 3:
            announce(
                self._database, seen, [worker.name for worker in self._announced], self._lease_s
            )
            self._announced, self._announced_at = seen, time.monotonic()
