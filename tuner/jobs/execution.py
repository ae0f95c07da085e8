"""Runs one claimed job, from where its last runner left it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from db.claims import Claim, ClaimLostError
from db.connection import Database
from db.results import Results
from measure.measuring import Measuring
from tensor_ir.entries import merged
from tensor_ir.errors import DatabaseError, DatabaseUnavailableError, NoWorkerError
from tensor_ir.targets.matching import Wanted
from tensor_ir.task import Task
from tuner.batch import Batch
from tuner.budget import Budget
from tuner.outcome import Progress
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

# A job that resumes with its budget spent still gets this long, to pick winners from its trials.
_LEAST_SECONDS = 0.5
# Unless the best has changed, progress events are this far apart, or this share of the time spent.
_REPORT_S, _REPORT_SHARE = 0.5, 0.005
_RENEWALS_PER_LEASE = 4
_ERRORS_SHOWN = 3  # in the error of a job in which several workloads failed


class _Reported(NamedTuple):
    """What the latest progress event said. Before the first, `position` is -1."""

    spent_s: float = 0.0
    position: int = -1
    best_s: float = 0.0


class Execution:
    """Tunes a job's workloads as one batch, and stores its progress and results as it goes.

    It is the batch's watcher. A job may list a workload more than once and the batch does not, so
    their positions differ.
    """

    def __init__(
        self,
        database: Database,
        claim: Claim,
        new_measurer: Callable[[Task], Measuring],
        competes: Callable[[Wanted], bool],
    ) -> None:
        """`competes` tells whether another job's target needs the same workers."""
        self.claim, self._new_measurer, self._competes = claim, new_measurer, competes
        self._results, self._started = Results(database, claim), time.monotonic()
        self._outcomes = [item.result for item in claim.items]
        self._names = [item.workload["name"] for item in claim.items]
        self._positions: list[list[int]] = []  # in the job, of each workload of the batch
        self._trials, self._reported = claim.job.trials_done, _Reported()
        self._turns = Turns(self._announce_wait)

    @property
    def spent_s(self) -> float:
        """Gives the time charged to the job by all its runners, without waits for the machine."""
        return self.claim.job.spent_s + self._turns.now() - self._started

    def run(self) -> None:
        """Runs the job. If the database is lost, the claim stays for the runner to hand back."""
        done = threading.Event()
        renewing = threading.Thread(target=self._keep_lease, args=[done], daemon=True)
        renewing.start()
        try:
            self._run_to_its_end()
        except (ClaimLostError, DatabaseError) as error:
            logger.warning("Job %s is left to another runner: %r", self.claim.job_id, error)
        finally:
            done.set()
            renewing.join()

    def _run_to_its_end(self) -> None:
        """Tunes, and then finishes the job, or queues it again if it was only paused."""
        try:
            is_over = self._tune()
        except NoWorkerError:
            is_over = False
        except (ClaimLostError, DatabaseUnavailableError):
            raise
        except Exception as error:  # trying again would only repeat it
            logger.exception("Job %s failed.", self.claim.job_id)
            return self.claim.finish(self.spent_s, f"{type(error).__name__}: {error}")
        if not is_over:
            return self.claim.release(self.spent_s)
        errors = [f"{o['name']}: {o['error']}" for o in self._outcomes if o and "error" in o]
        if len(errors) > _ERRORS_SHOWN:
            errors = [*errors[:_ERRORS_SHOWN], f"and {len(errors) - _ERRORS_SHOWN} more"]
        return self.claim.finish(self.spent_s, "; ".join(errors) or None)

    def _tune(self) -> bool:
        """Spends the rest of the budget on the workloads that have not failed.

        It gives False if the job was stopped early, to be cancelled or to let a more urgent one
        run.
        """
        job = self.claim.job
        entries = {
            position: item.entry()
            for position, item in enumerate(self.claim.items)
            if "error" not in (item.result or {})
        }
        places: dict[str, list[int]] = {}
        for position, entry in entries.items():
            places.setdefault(entry.workload.key, []).append(position)
        self._positions = list(places.values())
        budget = Budget(
            job.seconds and max(job.seconds - job.spent_s, min(job.seconds, _LEAST_SECONDS)),
            job.trials and max(job.trials - job.trials_done, 1),
        )
        distinct = merged(entries.values())
        batch = Batch(
            distinct,
            self.claim.target,
            self._results,
            self._new_measurer,
            self,
            job.seed,
            self._turns,
        )
        return batch.run(budget, self._started) != "stopped"

    def _keep_lease(self, done: threading.Event) -> None:
        while not done.wait(self.claim.lease_s / _RENEWALS_PER_LEASE):
            with suppress(DatabaseError, ClaimLostError):  # the job's own next write finds that out
                self.claim.renew(self.spent_s)

    def _announce_wait(self, awaited: str | None) -> None:
        """Reports what the job waits for, or with None that its wait for the machine is over."""
        position, spent_s = max(self._reported.position, 0), self.spent_s
        data = {"position": position, "name": self._names[position], "phase": "waiting"}
        figures = {"elapsed_s": spent_s, "trials": self._trials, "best_s": None}
        self.claim.report("progress", data | figures | {"waiting_for": awaited}, spent_s)

    def progress(self, position: int, progress: Progress) -> None:
        """Counts a trial, and stores a progress event if there is news or one is due."""
        if progress.phase != "finals":
            self._trials += 1
        spent_s, first, best_s = self.spent_s, self._positions[position][0], progress.best_s or 0
        pause_s = max(_REPORT_S, _REPORT_SHARE * spent_s)
        last = self._reported
        if spent_s > last.spent_s + pause_s or (first, best_s) != (last.position, last.best_s):
            self._reported = _Reported(spent_s, first, best_s)
            data = {"position": first, "name": self._names[first], "phase": progress.phase}
            figures = {"elapsed_s": spent_s, "trials": self._trials, "best_s": progress.best_s}
            self.claim.report("progress", data | figures, spent_s)

    def result(self, position: int, result: dict[str, Any]) -> None:
        """Stores a workload's new result at each of its positions in the job."""
        named = {at: result | {"name": self._names[at]} for at in self._positions[position]}
        if changed := {at: own for at, own in named.items() if own != self._outcomes[at]}:
            self.claim.set_results(changed)
        for at, own in changed.items():
            self._outcomes[at] = own

    def must_stop(self) -> bool:
        return self.claim.must_pause(self._competes)
