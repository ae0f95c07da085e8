"""One claimed job, from where its last runner left it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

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

_LEAST_SECONDS = 0.5  # of a job that resumes with its budget spent, to pick winners from its trials
_REPORT_S, _REPORT_SHARE = 0.5, 0.005  # between progress events, unless the best has changed


class Execution:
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
        self._trials, self._reported = claim.job.trials_done, (0.0, -1, 0.0)
        self._turns = Turns(self._announce_wait)

    @property
    def spent_s(self) -> float:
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
        more = f"; and {len(errors) - 3} more" * (len(errors) > 3)
        return self.claim.finish(self.spent_s, "; ".join(errors[:3]) + more or None)

    def _tune(self) -> bool:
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
        while not done.wait(self.claim.lease_s / 4):
            with suppress(DatabaseError, ClaimLostError):  # the job's own next write finds that out
                self.claim.renew(self.spent_s)

    def _announce_wait(self, awaited: str | None) -> None:
        """A job's `waiting_for` is that of its latest event."""
        position, spent_s = max(self._reported[1], 0), self.spent_s
        data = {"position": position, "name": self._names[position], "phase": "waiting"}
        figures = {"elapsed_s": spent_s, "trials": self._trials, "best_s": None}
        self.claim.report("progress", data | figures | {"waiting_for": awaited}, spent_s)

    def progress(self, position: int, progress: Progress) -> None:
        self._trials += progress.phase != "finals"
        spent_s, first, best_s = self.spent_s, self._positions[position][0], progress.best_s or 0
        pause_s = max(_REPORT_S, _REPORT_SHARE * spent_s)
        if spent_s > self._reported[0] + pause_s or (first, best_s) != self._reported[1:]:
            self._reported = spent_s, first, best_s
            data = {"position": first, "name": self._names[first], "phase": progress.phase}
            figures = {"elapsed_s": spent_s, "trials": self._trials, "best_s": progress.best_s}
            self.claim.report("progress", data | figures, spent_s)

    def result(self, position: int, result: dict[str, Any]) -> None:
        named = {at: result | {"name": self._names[at]} for at in self._positions[position]}
        if changed := {at: own for at, own in named.items() if own != self._outcomes[at]}:
            self.claim.set_results(changed)
        for at, own in changed.items():
            self._outcomes[at] = own

    def must_stop(self) -> bool:
        return self.claim.must_pause(self._competes)
