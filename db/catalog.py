"""Reads stored results for the service, which hands them out as JSON and a page at a time."""

import itertools
import json
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.connection import Database
from db.damage import (
    MALFORMED,
    Row,
    damaged_error,
    load_json,
    passing_over_damaged_pages,
    require_types,
    select_whole,
)
from db.jobs import submitted_workload
from db.names import Alias, aliases_of, index_result, matching
from db.readers import BEST, check_trial, read_best_latency, read_best_schedule, require_legal
from db.results import stored_best
from db.rows import (
    count_change,
    input_shapes,
    stored_targets,
    stored_tasks,
    target_of,
    task_of,
    tuned_description,
    whole_task_row,
)
from db.workers import live_workers
from tensor_ir.disturbance import Disturbed
from tensor_ir.errors import WorkloadError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright_runtime.sizes import capacities

_best, _trials = tables.best_schedules, tables.trials
_CHANGES = sa.select(tables.properties.c.value).filter_by(name="changes")
# SQLAlchemy takes several times as long as SQLite does, so an exact lookup goes without it.
_BEST_SQL = (
    "SELECT task_key, schedule, latency_s, generator_version, is_disturbed "
    "FROM best_schedules WHERE task_key = ?"
)
_TRIED_SQL = (
    "SELECT 1 FROM trials WHERE task_key = ? AND generator_version = ? AND schedule_key = ?"
)
_BEST_COLUMNS = list(BEST.selected_columns)
# SQLite's own wait for a lock backs off to 100 ms a try, while a commit takes only a few.
_LOCK_POLL_S, _LOCK_POLLS = 0.0005, 2000
_TRIAL_FIELDS = (
    "id",
    "task_key",
    "status",
    "latency_s",
    "predicted_s",
    "detail",
    "schedule",
    "created_at",
)


class Stored(NamedTuple):
    """A task's result, with its schedule still as the JSON that was stored."""

    schedule: dict[str, Any]
    latency_s: float
    generator_version: int


class Listed(NamedTuple):
    """One line of a list of results. Its `id` is the task's key."""

    id: str
    name: str
    input_shapes: list[list[int]]  # a run-time size is at its capacity
    dims: dict[str, list[int]]  # the first and the last value of each range
    target: BaseTarget
    latency_s: float
    generator_version: int
    measured_at: float
    aliases: Sequence[Alias] = ()


def _listed(row: Row) -> Listed:
    name, shapes = whole_task_row(row).name, [shape for _, shape, *_ in row.definition["inputs"]]
    dims = row.definition.get("dims", {})
    if tuned := tuned_description(row):
        name, shapes, dims = str(tuned["name"]), input_shapes(tuned), tuned.get("dims", {})
        if dims:
            shapes = [list(capacities(x.shape)) for x in Workload.parse(tuned).inputs]
    return Listed(
        row.key,
        name,
        shapes,
        {dim: ends for dim, ends in dims.items() if isinstance(ends, list)},
        target_of(row),
        read_best_latency(row),
        row.generator_version,
        row.measured_at,
    )


def _found(
    connection: sa.Connection,
    results: sa.Select[Any],
    keys: sa.Select[Any],
    before: tuple[float, str] | None,
    limit: int,
) -> list[Listed]:
    """Gives the latest of the results with these keys. It asks again if some were damaged."""
    order = tables.search_index.c.measured_at, tables.search_index.c.task_key
    keys = keys.where(sa.tuple_(*order) < before) if before else keys
    keys = keys.order_by(*map(sa.desc, order)).limit(limit)
    found: list[Listed] = []
    for offset in itertools.count(0, limit):
        part = connection.scalars(keys.offset(offset)).all()
        own = results.where(_best.c.task_key.in_(part))
        found += select_whole(connection, own, _listed, "result")
        if len(found) >= limit or len(part) < limit:
            break
    return found[:limit]


def _trial(row: Row) -> dict[str, Any]:
    check_trial(row)
    return {field: row._mapping[field] for field in _TRIAL_FIELDS} | {"disturbed": row.is_disturbed}


class Catalog:
    """The service's view of the stored results and their trials."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._direct: sqlite3.Connection | None = None

    def stored(self, task: Task) -> Stored | None:
        """Gives the task's best schedule, unless it is damaged. It is for one thread at a time."""
        if self._database.path and not self._database.is_frozen:
            with suppress(sqlite3.Error, *MALFORMED):  # the usual way reports what is wrong
                return self._stored_directly(task)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            if best := stored_best(connection, task):
                return Stored(best.schedule.to_json(), best.latency_s, best.generator_version)
        return None

    def _stored_directly(self, task: Task) -> Stored | None:
        """Does the work of `results.stored_best`, with the same checks, in plain `sqlite3`."""
        if not (rows := self._select_directly(_BEST_SQL, task.key)):
            return None
        key, text, latency_s, version, flag = rows[0]
        stored = Stored(load_json(text), Disturbed(latency_s) if flag else latency_s, version)
        require_types(_BEST_COLUMNS, (key, stored.schedule, latency_s, version, bool(flag)))
        schedule = read_best_schedule(stored)
        is_current = version == GENERATOR_VERSION
        if is_current and not self._select_directly(_TRIED_SQL, key, version, schedule.key):
            require_legal(task, schedule)
        return stored

    def _select_directly(self, query: str, *values: object) -> list[Any]:
        """Runs a query on a connection of its own, and polls while the database is locked."""
        if self._direct is None:
            self._direct = sqlite3.connect(str(self._database.path), 0, check_same_thread=False)
        for _ in range(_LOCK_POLLS):
            try:
                return self._direct.execute(query, values).fetchall()
            except sqlite3.OperationalError as error:
                if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                    raise
            time.sleep(_LOCK_POLL_S)
        raise sqlite3.OperationalError("database is locked")

    def has_result(self, key: str) -> bool:
        with self._database.reading() as connection:
            return bool(connection.scalar(sa.select(_best.c.task_key).filter_by(task_key=key)))

    def close(self) -> None:
        if self._direct:
            self._direct.close()

    def changes(self) -> int:
        """Gives the counter of changes. While it stays the same, so does every lookup's answer."""
        with self._database.reading() as connection:
            count = connection.scalar(_CHANGES)
        return count if isinstance(count, int) else 0  # the next change makes it a number again

    def latest(
        self,
        before: tuple[float, str] | None,
        limit: int,
        name: str = "",
        target_key: str = "",
        search: str = "",
    ) -> list[Listed]:
        """Gives a page of results, the latest first.

        `before` is the time and id of the last result of the previous page. The other arguments
        narrow the list down, as `names.matching` says.
        """
        order = _best.c.measured_at, _best.c.task_key
        figures = _best.c.latency_s, _best.c.is_disturbed, _best.c.generator_version, order[0]
        query = stored_tasks().join(_best).add_columns(*figures).order_by(*map(sa.desc, order))
        with self._database.reading() as connection:
            if name or search or target_key:
                found = _found(connection, query, matching(name, search, target_key), before, limit)
            else:
                query = query.where(sa.tuple_(*order) < before) if before else query
                found = select_whole(connection, query, _listed, "result", limit=limit)
            aliases = aliases_of(connection, [result.id for result in found])
        return [result._replace(aliases=aliases[result.id]) for result in found]

    def aliases(self, key: str) -> list[Alias]:
        with self._database.reading() as connection:
            return aliases_of(connection, [key])[key]

    def task(self, key: str, alias_key: str | None = None) -> Task | None:
        """Gives the task with this key, or None if there is none or it lacks the alias.

        Its workload has the names and the order of that alias, or else those that it was tuned with.
        Where those are unknown, as for a result that an earlier release tuned without a job, it is
        canonical.
        """
        query = stored_tasks().where(tables.tasks.c.key == key)
        damaged: list[Row] = []
        with self._database.reading() as connection:
            rows = select_whole(connection, query, whole_task_row, "task", damaged=damaged)
            if damaged:
                raise damaged_error(connection, f"result {key}")
            if not rows:
                return None
            description = tuned_description(rows[0]) or submitted_workload(connection, key)
            aliases = {alias.key: alias for alias in aliases_of(connection, [key])[key]}
        alias = aliases.get(alias_key or Alias("", "", json.dumps(description)).key)
        if alias_key and not alias:
            return None
        if alias and alias.workload:
            description = json.loads(alias.workload)
        task = None
        with suppress(WorkloadError):
            task = Task(Workload.parse(description), target_of(rows[0]))
        if not (task and task.key == key):
            task = task_of(rows[0])
        if task and alias:
            task = Task(replace(task.workload, name=alias.name, from_op=alias.from_op), task.target)
        return task

    def trials(self, after: int, limit: int, **owner: str) -> list[dict[str, Any]]:
        """Gives a page of the trials of one `job_id` or one `task_key`, oldest first."""
        columns = (_trials.c[field] for field in (*_TRIAL_FIELDS, "schedule_key", "is_disturbed"))
        query = sa.select(*columns).filter_by(**owner).where(_trials.c.id > after)
        with self._database.reading() as connection:
            return select_whole(
                connection, query.order_by(_trials.c.id), _trial, "trial", limit=limit
            )

    def targets(self) -> list[BaseTarget]:
        """Gives every target that is stored, and the hardware of the present workers."""
        stored: list[BaseTarget] = []
        with passing_over_damaged_pages(), self._database.reading() as connection:
            stored = stored_targets(connection)
        present = (worker.target for worker in live_workers(self._database))
        return list({target.key: target for target in (*stored, *present)}.values())

    def forget(self, key: str) -> bool:
        """Drops a task's result and its trials, and tells whether it had a result.

        This is the way to start afresh after measuring on a faulty machine.
        """
        with self._database.writing() as connection:
            is_there = connection.execute(sa.delete(_best).filter_by(task_key=key)).rowcount == 1
            if is_there:
                connection.execute(sa.delete(_trials).filter_by(task_key=key))
                index_result(connection, key)
                count_change(connection)
            return is_there
