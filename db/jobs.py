"""Jobs as their submitters see them: queueing, reading and cancelling. `claims` has the runner's side."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from db.connection import Database
from db.tables import job_events, job_receipts, job_workloads, jobs, trials
from search_space.canonical import digest
from search_space.entries import Entry
from search_space.errors import InputError, TilewrightError
from search_space.matching import Wanted, wanted_from_json, wanted_to_json
from search_space.workload import Workload


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE = (JobState.QUEUED.value, JobState.RUNNING.value)


class QueueFullError(TilewrightError):
    pass


@dataclass(frozen=True)
class JobOrder:
    entries: Sequence[Entry]
    target: Wanted
    seconds: float | None  # these two are the budget of the whole job
    trials: int | None = None
    seed: int = 0
    priority: int = 0


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    state: JobState
    target: Wanted
    seconds: float | None
    trials: int | None
    seed: int
    priority: int
    error: str | None
    is_cancelling: bool
    created_at: float
    finished_at: float | None
    spent_s: float
    trials_done: int
    workloads: int


class Item(NamedTuple):
    """One of a job's workloads, as JSON, with its result so far."""

    workload: dict[str, Any]
    weight: int
    result: dict[str, Any] | None

    def entry(self) -> Entry:
        return Entry(Workload.parse(self.workload), self.weight)


class Event(NamedTuple):
    number: int
    kind: str
    data: dict[str, Any]


class JobQueue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def submit(
        self, order: JobOrder, receipt: str | None = None, most_queued: float = float("inf")
    ) -> Job:
        """A request like one that is still active joins that job, and may raise its priority.

        A `receipt` that was seen before gives the job that it got then, in whatever state.
        """
        items = [(json.dumps(entry.workload.to_json()), entry.weight) for entry in order.entries]
        row = {"target": wanted_to_json(order.target), "seconds": order.seconds}
        row |= {"trials": order.trials, "seed": order.seed}
        request_key = digest([row, items])
        with self._database.writing() as connection:
            job_id = _receipted(connection, receipt, request_key) if receipt else None
            if job_id is None:
                job_id = _joined(connection, request_key, order.priority)
                if job_id is None:
                    row |= {"request_key": request_key, "priority": order.priority}
                    job_id = self._queued(connection, row, items, most_queued)
                if receipt:
                    kept = {"key": receipt, "request_key": request_key, "job_id": job_id}
                    connection.execute(sa.insert(job_receipts), kept)
            return read_jobs(connection, jobs.c.id == job_id)[0]

    def _queued(
        self,
        connection: sa.Connection,
        row: dict[str, Any],
        items: list[tuple[str, int]],
        most: float,
    ) -> str:
        waiting = sa.select(sa.func.count()).where(jobs.c.state == JobState.QUEUED.value)
        if (connection.scalar(waiting) or 0) >= most:
            raise QueueFullError(f"the queue is at its limit of {most:,} jobs; try again later")
        job_id = uuid.uuid4().hex
        fresh = {"id": job_id, "state": JobState.QUEUED.value, "epoch": 0}
        connection.execute(sa.insert(jobs).values(**row, **fresh, created_at=self._database.now))
        rows = [
            {"job_id": job_id, "position": position, "workload": workload, "count": count}
            for position, (workload, count) in enumerate(items)
        ]
        connection.execute(sa.insert(job_workloads), rows)
        add_event(connection, job_id, "state", {"state": JobState.QUEUED.value})
        return job_id

    def get(self, job_id: str) -> tuple[Job, list[Item]] | None:
        with self._database.reading() as connection:
            found = read_jobs(connection, jobs.c.id == job_id)
            return (found[0], read_items(connection, job_id)) if found else None

    def latest(
        self, state: JobState | None, before: tuple[float, str] | None, limit: int
    ) -> list[Job]:
        """`before` is the time and id of the last job of the previous page."""
        conditions = [jobs.c.state == state.value] if state else []
        conditions += [sa.tuple_(jobs.c.created_at, jobs.c.id) < before] if before else []
        with self._database.reading() as connection:
            return read_jobs(connection, sa.and_(sa.true(), *conditions), limit)

    def counts(self) -> dict[JobState, int]:
        query = sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)
        with self._database.reading() as connection:
            found = dict(connection.execute(query).all())
        return {state: found.get(state.value, 0) for state in JobState}

    def events(self, job_id: str, after: int, limit: int) -> tuple[JobState, list[Event]] | None:
        query = sa.select(job_events.c.number, job_events.c.kind, job_events.c.data)
        query = query.filter_by(job_id=job_id).where(job_events.c.number > after)
        with self._database.reading() as connection:
            state = connection.scalar(sa.select(jobs.c.state).filter_by(id=job_id))
            rows = connection.execute(query.order_by(job_events.c.number).limit(limit))
            return (JobState(state), [Event(*row) for row in rows]) if state else None

    def cancel(self, job_id: str) -> None:
        """A running job ends once its runner has stored the best so far. An ended one stays as it is."""
        with self._database.writing() as connection:
            state = connection.scalar(sa.select(jobs.c.state).filter_by(id=job_id))
            if state == JobState.QUEUED:
                set_state(connection, job_id, JobState.CANCELLED, finished_at=self._database.now)
            elif state == JobState.RUNNING:
                connection.execute(sa.update(jobs).filter_by(id=job_id).values(is_cancelling=True))


def _receipted(connection: sa.Connection, receipt: str, request_key: str) -> str | None:
    row = connection.execute(sa.select(job_receipts).filter_by(key=receipt)).first()
    if row and row.request_key != request_key:
        raise InputError("this Idempotency-Key was used for another request; send a new one")
    return str(row.job_id) if row else None


def _joined(connection: sa.Connection, request_key: str, priority: int) -> str | None:
    twin = sa.select(jobs.c.id).filter_by(request_key=request_key, is_cancelling=False)
    job_id: str | None = connection.scalar(twin.where(jobs.c.state.in_(ACTIVE)))
    if job_id:
        lower = sa.update(jobs).filter_by(id=job_id).where(jobs.c.priority < priority)
        connection.execute(lower.values(priority=priority))
    return job_id


def add_event(connection: sa.Connection, job_id: str, kind: str, data: dict[str, Any]) -> None:
    last = connection.scalar(sa.select(sa.func.max(job_events.c.number)).filter_by(job_id=job_id))
    row = {"job_id": job_id, "number": (last or 0) + 1, "kind": kind, "data": data}
    connection.execute(sa.insert(job_events), row)


def set_state(connection: sa.Connection, job_id: str, state: JobState, **values: Any) -> None:
    connection.execute(sa.update(jobs).filter_by(id=job_id).values(state=state.value, **values))
    error = {"error": values["error"]} if values.get("error") else {}
    add_event(connection, job_id, "state", {"state": state.value} | error)


def read_jobs(
    connection: sa.Connection, condition: sa.ColumnElement[bool], limit: int = 1
) -> list[Job]:
    own = job_workloads.c.job_id == jobs.c.id
    derived = (
        sa.select(job_workloads.c.workload).where(own, job_workloads.c.position == 0),
        sa.select(sa.func.count()).where(own),
        sa.select(sa.func.count()).where(trials.c.job_id == jobs.c.id),
    )
    query = sa.select(jobs, *(part.correlate(jobs).scalar_subquery() for part in derived))
    query = query.where(condition).order_by(jobs.c.created_at.desc(), jobs.c.id.desc())
    found = []
    for row in connection.execute(query.limit(limit)):
        *_, first, count, done = row
        name = json.loads(first)["name"] + f" and {count - 1} more" * (count > 1)
        found.append(Job(
            row.id, name, JobState(row.state), wanted_from_json(row.target), row.seconds, row.trials,
            row.seed, row.priority, row.error, row.is_cancelling, row.created_at, row.finished_at,
            row.spent_s, done, count,
        ))  # fmt: skip
    return found


def read_items(connection: sa.Connection, job_id: str) -> list[Item]:
    columns = job_workloads.c
    query = sa.select(columns.workload, columns["count"], columns.result).filter_by(job_id=job_id)
    rows = connection.execute(query.order_by(columns.position))
    return [Item(json.loads(workload), count, result) for workload, count, result in rows]
