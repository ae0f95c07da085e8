"""The job queue as submitters see it. `claims` has the runner's side."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from db.connection import Database
from db.damage import MALFORMED, Row, damaged_error, require, select_whole
from db.tables import job_events, job_receipts, job_workloads, jobs, trials
from tensor_ir.canonical import digest
from tensor_ir.entries import Entry
from tensor_ir.errors import InputError, TilewrightError
from tensor_ir.targets.matching import Wanted, wanted_from_json, wanted_to_json


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE = (JobState.QUEUED.value, JobState.RUNNING.value)

# What readers of a result and of each kind of event rely on.
_RESULT_FIELDS = {"name", "match", "latency_s", "stale", "origin", "target", "schedule"}
_EVENT_FIELDS = {
    "state": {"state"},
    "progress": {"name", "elapsed_s", "trials", "best_s"},
    "result": {"name", "match", "latency_s", "error"},
}


class QueueFullError(TilewrightError):
    """As many jobs are waiting as the server allows."""


@dataclass(frozen=True)
class JobOrder:
    """What a submitter asks for: workloads, the hardware for them, and one budget."""

    entries: Sequence[Entry]
    target: Wanted
    seconds: float | None  # these two are the budget of the whole job
    trials: int | None = None
    seed: int = 0
    priority: int = 0
    name: str | None = None  # such as that of the file that listed the workloads


@dataclass(frozen=True)
class Job:
    """A stored job as it stands. `seconds` and `trials` are its budget, and `workloads` a count."""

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
    aliases: dict[str, Any]  # from `Entry.aliases_json`

    def entry(self) -> Entry:
        return Entry.parse({"workload": self.workload, "count": self.weight} | self.aliases)

    @property
    def twin_names(self) -> list[str]:
        return [twin["name"] for twin in self.aliases.get("twins", ())]


class Event(NamedTuple):
    """One entry of a job's stream of events. They are numbered from 1 within the job."""

    number: int
    kind: str
    data: dict[str, Any]


class JobQueue:
    """Submits, reads and cancels jobs."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def submit(
        self, order: JobOrder, receipt: str | None = None, most_queued: float = float("inf")
    ) -> Job:
        """Queues the order, and gives its job.

        An order like one that is still active joins that job, and may raise its priority. A
        `receipt` stands for the request's Idempotency-Key. One that was seen before gives the job
        that it got then, in whatever state.
        """
        items = [(json.dumps(entry.workload.to_json()), entry.weight) for entry in order.entries]
        row = {"target": wanted_to_json(order.target), "seconds": order.seconds}
        row |= {"trials": order.trials, "seed": order.seed}
        aliases = [entry.aliases_json() for entry in order.entries]
        # A request with none of these further names keeps the key that earlier releases gave it.
        names = [order.name, *(own.get("twins") for own in aliases)]
        request_key = digest([row, items, names] if any(names) else [row, items])
        with self._database.writing() as connection:
            job_id = _job_of_receipt(connection, receipt, request_key) if receipt else None
            if job_id is None:
                job_id = _join_active_job(connection, request_key, order.priority)
                if job_id is None:
                    row |= {"request_key": request_key, "priority": order.priority}
                    row |= {"name": order.name}
                    job_id = self._enqueue(connection, row, items, aliases, most_queued)
                if receipt:
                    kept = {"key": receipt, "request_key": request_key, "job_id": job_id}
                    connection.execute(sa.insert(job_receipts), kept)
            job = read_job(connection, job_id)
            assert job is not None
            return job

    def _enqueue(
        self,
        connection: sa.Connection,
        row: dict[str, Any],
        items: list[tuple[str, int]],
        aliases: list[dict[str, Any]],
        most: float,
    ) -> str:
        """Inserts a new job and gives its id, unless `most` jobs are waiting already."""
        waiting = sa.select(sa.func.count()).where(jobs.c.state == JobState.QUEUED.value)
        if (connection.scalar(waiting) or 0) >= most:
            raise QueueFullError(f"the queue is at its limit of {most:,} jobs; try again later")
        job_id = uuid.uuid4().hex
        fresh = {"id": job_id, "state": JobState.QUEUED.value, "epoch": 0}
        connection.execute(sa.insert(jobs).values(**row, **fresh, created_at=self._database.now))
        rows = [
            {"job_id": job_id, "position": position, "workload": workload, "count": count}
            | {"aliases": json.dumps(aliases[position])}
            for position, (workload, count) in enumerate(items)
        ]
        connection.execute(sa.insert(job_workloads), rows)
        add_event(connection, job_id, "state", {"state": JobState.QUEUED.value})
        return job_id

    def get(self, job_id: str) -> tuple[Job, list[Item]] | None:
        with self._database.reading() as connection:
            job = read_job(connection, job_id)
            return (job, read_items(connection, job_id)) if job else None

    def latest(
        self, state: JobState | None, before: tuple[float, str] | None, limit: int
    ) -> list[Job]:
        """Gives a page of jobs, the newest first.

        `before` is the time and id of the last job of the previous page.
        """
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
        """Gives the job's state and its events after number `after`, or None if there is no job."""
        query = sa.select(job_events.c.number, job_events.c.kind, job_events.c.data)
        query = query.filter_by(job_id=job_id).where(job_events.c.number > after)
        with self._database.reading() as connection:
            state = connection.scalar(sa.select(jobs.c.state).filter_by(id=job_id))
            if state is not None and state not in list(JobState):
                raise damaged_error(connection, f"job {job_id}")
            query = query.order_by(job_events.c.number)
            events = select_whole(connection, query, read_event, "job event", limit=limit)
            return (JobState(state), events) if state else None

    def cancel(self, job_id: str) -> None:
        """Cancels a job, unless it has ended.

        A queued job ends at once, and a running one once its runner has stored the best so far.
        """
        with self._database.writing() as connection:
            state = connection.scalar(sa.select(jobs.c.state).filter_by(id=job_id))
            if state == JobState.QUEUED:
                set_state(connection, job_id, JobState.CANCELLED, finished_at=self._database.now)
            elif state == JobState.RUNNING:
                connection.execute(sa.update(jobs).filter_by(id=job_id).values(is_cancelling=True))


def _job_of_receipt(connection: sa.Connection, receipt: str, request_key: str) -> str | None:
    """Gives the id of the job that this receipt got before, or None if the receipt is new."""
    row = connection.execute(sa.select(job_receipts).filter_by(key=receipt)).first()
    if row and row.request_key != request_key:
        raise InputError("this Idempotency-Key was used for another request; send a new one")
    if row and not connection.scalar(sa.select(jobs.c.id).filter_by(id=row.job_id)):
        raise damaged_error(connection, "the record of this Idempotency-Key")
    return str(row.job_id) if row else None


def _join_active_job(connection: sa.Connection, request_key: str, priority: int) -> str | None:
    """Gives the id of an active job for the same request, raised to `priority`, or None."""
    twin = sa.select(jobs.c.id).filter_by(request_key=request_key, is_cancelling=False)
    whole = read_jobs(
        connection, jobs.c.id.in_(twin.where(jobs.c.state.in_(ACTIVE)).correlate(None))
    )
    job_id = whole[0].id if whole else None
    if job_id:
        lower = sa.update(jobs).filter_by(id=job_id).where(jobs.c.priority < priority)
        connection.execute(lower.values(priority=priority))
    return job_id


def add_event(
    connection: sa.Connection, job_id: str, kind: str, data: dict[str, Any], is_repeat: bool = False
) -> None:
    """Appends an event to the job's stream, with the next number."""
    numbers = sa.select(sa.func.max(job_events.c.number)).filter_by(job_id=job_id)
    # The bound leaves out a damaged number that has become text, which SQLite sorts above all.
    last = connection.scalar(numbers.where(job_events.c.number < 2**31 - 1))
    row = {"job_id": job_id, "number": (last or 0) + 1, "kind": kind, "data": data}
    connection.execute(sa.insert(job_events), row | {"is_repeat": is_repeat})


def set_state(connection: sa.Connection, job_id: str, state: JobState, **values: Any) -> None:
    """Changes a job's state along with any other columns, and adds the event that reports it."""
    connection.execute(sa.update(jobs).filter_by(id=job_id).values(state=state.value, **values))
    error = {"error": values["error"]} if values.get("error") else {}
    add_event(connection, job_id, "state", {"state": state.value} | error)


def read_job(connection: sa.Connection, job_id: str) -> Job | None:
    damaged: list[Row] = []
    found = read_jobs(connection, jobs.c.id == job_id, damaged=damaged)
    if damaged:
        raise damaged_error(connection, f"job {job_id}")
    return found[0] if found else None


def read_jobs(
    connection: sa.Connection,
    condition: sa.ColumnElement[bool],
    limit: int = 1,
    damaged: list[Row] | None = None,
) -> list[Job]:
    """Gives the newest jobs that meet the condition, with their counts of workloads and trials."""
    own = job_workloads.c.job_id == jobs.c.id
    derived = (
        sa.select(job_workloads.c.workload).where(own, job_workloads.c.position == 0),
        sa.select(sa.func.count()).where(own),
        sa.select(sa.func.count()).where(trials.c.job_id == jobs.c.id),
    )
    query = sa.select(jobs, *(part.correlate(jobs).scalar_subquery() for part in derived))
    query = query.where(condition).order_by(jobs.c.created_at.desc(), jobs.c.id.desc())
    return select_whole(connection, query, _job, "job", limit=limit, damaged=damaged)


def _job(row: Row) -> Job:
    first, count, done = list(row)[-3:]
    others = f" and {count - 1} more" if count > 1 else ""
    name = row.name or json.loads(first)["name"] + others
    return Job(
        row.id, name, JobState(row.state), wanted_from_json(row.target), row.seconds, row.trials,
        row.seed, row.priority, row.error, row.is_cancelling, row.created_at, row.finished_at,
        row.spent_s, done, count,
    )  # fmt: skip


def read_event(row: Row) -> Event:
    require(row.data.keys() >= _EVENT_FIELDS[row.kind], "its data are incomplete")
    return Event(row.number, row.kind, row.data)


def read_items(connection: sa.Connection, job_id: str) -> list[Item]:
    """Gives a job's workloads in order, each with its result so far.

    A damaged result counts as none yet. A damaged workload makes the whole job unreadable.
    """
    columns = job_workloads.c
    own = sa.select(columns.position).filter_by(job_id=job_id).order_by(columns.position)
    query = own.add_columns(columns.result)
    results = dict(select_whole(connection, query, read_result, "result of a job"))
    damaged: list[Row] = []
    query = own.add_columns(columns.workload, columns["count"], columns.aliases)
    items = select_whole(connection, query, read_item, "workload of a job", damaged=damaged)
    if damaged:
        raise damaged_error(connection, f"job {job_id}")
    return [item._replace(result=results.get(position)) for position, item in enumerate(items)]


def read_item(row: Row) -> Item:
    workload, count = json.loads(row.workload), row._mapping["count"]
    require(isinstance(workload["name"], str) and count > 0, "its name or count is unreadable")
    item = Item(workload, count, None, json.loads(row.aliases or "{}"))
    require(all(isinstance(name, str) for name in item.twin_names), "a twin's name is no text")
    return item


def read_result(row: Row) -> tuple[int, dict[str, Any] | None]:
    """Gives a workload's position in its job, and its result, its error, or None as yet."""
    if (result := row.result) is not None and not result.keys() >= {"name", "error"}:
        require(result.keys() >= _RESULT_FIELDS, "it is incomplete")
        figures = [result["latency_s"] or 0, *result.get("breakdown_s", {}).values()]
        require(all(isinstance(figure, int | float) for figure in figures), "a time is no number")
    return row.position, result


def submitted_workload(connection: sa.Connection, task_key: str) -> dict[str, Any] | None:
    """Gives the workload as the first job that tuned this task received it, if that job is kept."""
    tuned_by = sa.select(trials.c.job_id).filter_by(task_key=task_key)
    query = sa.select(job_workloads.c.workload, job_workloads.c.result).join(jobs)
    query = query.where(jobs.c.id.in_(tuned_by)).order_by(
        jobs.c.created_at, job_workloads.c.position
    )
    for text, result in connection.execute(query).all():
        with suppress(*MALFORMED):
            if result["id"] == task_key:
                return dict(json.loads(text))
    return None
