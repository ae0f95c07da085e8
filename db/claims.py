"""The job queue as runners see it.

A runner claims a job for the length of a lease, and keeps renewing that. If the runner dies, the
lease runs out and another one claims the job. Each claim raises the job's `epoch`, and every write
checks the epoch, so a runner that has lost its job can no longer change it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from db.connection import Database
from db.damage import DamagedDatabaseError, Row, damaged_error, select_whole
from db.jobs import JobState, add_event, read_items, read_job, set_state
from db.tables import job_workloads, jobs
from tensor_ir.errors import DatabaseUnavailableError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.matching import Wanted, wanted_from_json

LEASE_S = 15.0
MAX_ATTEMPTS = 3  # a job fails once this many runners in a row have died without storing a trial
_STALL_S = 5.0  # a longer wait for the database is an outage, which must not use up a job's budget

# Gives the hardware that a job would get from this runner now, or None if it has none for it.
Finder = Callable[[Wanted], BaseTarget | None]

_QUEUED, _RUNNING = (jobs.c.state == state.value for state in (JobState.QUEUED, JobState.RUNNING))


class ClaimLostError(Exception):
    """Another runner has taken the job over."""


def claim_next(database: Database, find: Finder, lease_s: float = LEASE_S) -> Claim | None:
    """Claims the most urgent job that `find` has hardware for, or gives None.

    A running job whose lease has run out counts as waiting, since its runner has probably died.
    """
    query = sa.select(jobs).where(_QUEUED | (_RUNNING & (jobs.c.lease_until < database.now)))
    query = query.order_by(jobs.c.priority.desc(), jobs.c.created_at)
    damaged: list[Row] = []
    with database.reading() as connection:  # an idle runner takes no write lock
        waiting = select_whole(connection, query, _waiting, "job", damaged=damaged)
    if not (damaged or any(row.state == JobState.RUNNING or find(t) for row, t in waiting)):
        return None
    with database.writing() as connection:
        for row in damaged:
            _fail_damaged(connection, database, row.id)
        for row, wanted in select_whole(connection, query, _waiting, "job"):
            if row.state == JobState.RUNNING and not _requeue_abandoned(connection, database, row):
                continue
            if target := find(wanted):
                lease = {"epoch": row.epoch + 1, "lease_until": database.now + lease_s}
                set_state(connection, row.id, JobState.RUNNING, target=target.to_json(), **lease)
                try:
                    return Claim(database, connection, row.id, row.epoch + 1, target, lease_s)
                except DamagedDatabaseError:
                    _fail_damaged(connection, database, row.id)
    return None


def _waiting(row: Row) -> tuple[Row, Wanted]:
    return row, wanted_from_json(row.target)


def _fail_damaged(connection: sa.Connection, database: Database, job_id: str) -> None:
    """Takes a job that cannot be read out of the queue, so that it holds up no other."""
    error = f"{damaged_error(connection, 'the job')}; submit it again"
    if connection.scalar(sa.select(jobs.c.id).filter_by(id=job_id)):
        set_state(connection, job_id, JobState.FAILED, finished_at=database.now, error=error)


def _requeue_abandoned(
    connection: sa.Connection, database: Database, abandoned: sa.Row[Any]
) -> bool:
    """Queues a job again whose runner has died, and tells whether it did.

    The job ends instead if it was being cancelled, or if too many runners have died on it.
    """
    job_id, deaths = abandoned.id, abandoned.deaths + 1
    if abandoned.is_cancelling:
        set_state(connection, job_id, JobState.CANCELLED, finished_at=database.now)
    elif deaths >= MAX_ATTEMPTS:
        error = f"its runner died {deaths} times in a row"
        set_state(connection, job_id, JobState.FAILED, finished_at=database.now, error=error)
    else:
        set_state(connection, job_id, JobState.QUEUED, deaths=deaths)
        return True
    return False


class Claim:
    """A runner's hold on one job.

    Once the job is another runner's, its writes raise ClaimLostError and change nothing.
    """

    def __init__(
        self,
        database: Database,
        connection: sa.Connection,
        job_id: str,
        epoch: int,
        target: BaseTarget,
        lease_s: float,
    ) -> None:
        self._database, self.job_id, self.target, self.lease_s = database, job_id, target, lease_s
        self._held = sa.update(jobs).filter_by(id=job_id, epoch=epoch).where(_RUNNING)
        job = read_job(connection, job_id)
        assert job is not None
        self.job, self.items = job, read_items(connection, job_id)
        self.is_left = False  # whether the job has been finished or released
        self._has_stalled = False
        self._reported_s: dict[object, float | None] = {}  # the latest best, by position

    @contextmanager
    def writing(self, **changes: Any) -> Iterator[sa.Connection]:
        """Opens a write transaction that renews the lease and applies `changes` to the job's row.

        A write that had to wait for long still succeeds, but all later ones are refused. The run
        then ends, and `hand_back` queues the job with the budget that it had before the wait.
        """
        if self._has_stalled:
            raise DatabaseUnavailableError(f"the database {self._database.name} was away for long")
        renewal = self._held.values(lease_until=self._database.now + self.lease_s, **changes)
        asked = time.monotonic()
        with self._database.writing() as connection:
            self._has_stalled |= time.monotonic() - asked > _STALL_S
            if connection.execute(renewal).rowcount != 1:
                raise ClaimLostError(self.job_id)
            yield connection

    def hand_back(self) -> None:
        """Queues the job again if it is still held, as after a run that the database cut short.

        That does not count as a death of its runner, and only time that was stored is charged.
        """
        with self._database.writing() as connection:
            if connection.execute(self._held.values(lease_until=self._database.now)).rowcount:
                self._set_state(connection, JobState.QUEUED, None)

    def renew(self, spent_s: float) -> None:
        with self.writing(spent_s=spent_s):
            pass

    def forgive(self, connection: sa.Connection) -> None:
        """Resets the count of dead runners, since a job that stores trials is not killing them."""
        connection.execute(self._held.where(jobs.c.deaths > 0).values(deaths=0))

    def report(self, kind: str, data: dict[str, Any], spent_s: float) -> None:
        """Adds an event to the job's stream, and records the time spent so far."""
        position, best_s = data.get("position"), data.get("best_s")
        is_repeat = best_s is not None and self._reported_s.get(position) == best_s
        with self.writing(spent_s=spent_s) as connection:
            add_event(connection, self.job_id, kind, data, is_repeat)
        self._reported_s[position] = best_s

    def set_results(self, results: Mapping[int, dict[str, Any]]) -> None:
        """Stores results, keyed by their workload's position in the job, with an event for each."""
        with self.writing() as connection:
            for position, result in results.items():
                item = sa.update(job_workloads).filter_by(job_id=self.job_id, position=position)
                connection.execute(item.values(result=result))
                summary = {key: result.get(key) for key in ("name", "match", "latency_s", "error")}
                summary |= {"position": position, "disturbed": result.get("disturbed", False)}
                add_event(connection, self.job_id, "result", summary)

    def must_pause(self, competes: Callable[[Wanted], bool]) -> bool:
        """Tells whether the job is being cancelled, or a more urgent one wants its hardware."""
        with self._database.reading() as connection:
            own = connection.execute(sa.select(jobs).filter_by(id=self.job_id)).one()
            urgent = sa.select(jobs).where(_QUEUED, jobs.c.priority > own.priority)
            rivals = select_whole(connection, urgent, _waiting, "job")
        return own.is_cancelling or any(competes(wanted) for _, wanted in rivals)

    def release(self, spent_s: float) -> None:
        """Queues the job again with what is left of its budget, unless it is being cancelled."""
        self._leave(JobState.QUEUED, spent_s)

    def finish(self, spent_s: float, error: str | None) -> None:
        """Ends the job as succeeded, or as failed with `error`, unless it is being cancelled."""
        self._leave(JobState.FAILED if error else JobState.SUCCEEDED, spent_s, error)

    def _leave(self, state: JobState, spent_s: float, error: str | None = None) -> None:
        with self.writing(spent_s=spent_s) as connection:
            self._set_state(connection, state, error)
        self.is_left = True

    def _set_state(self, connection: sa.Connection, state: JobState, error: str | None) -> None:
        if connection.scalar(sa.select(jobs.c.is_cancelling).filter_by(id=self.job_id)):
            state = JobState.CANCELLED
        finished_at = None if state is JobState.QUEUED else self._database.now
        error = error and error.replace("\0", " ")
        set_state(connection, self.job_id, state, finished_at=finished_at, error=error)
