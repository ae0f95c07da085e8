"""Stored results as the service hands them out: as stored JSON, a page at a time."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from db import tables
from db.connection import Database
from db.rows import count_change, stored_tasks, target_of, task_of
from db.workers import live_workers
from search_space.task import AnyTarget, Task, target_from_json

_best, _trials = tables.best_schedules, tables.trials
_STORED = sa.select(
    _best.c.task_key, _best.c.schedule, _best.c.latency_s, _best.c.generator_version
)
_STORED_AMONG = _STORED.where(_best.c.task_key.in_(sa.bindparam("keys", expanding=True)))
_STORED_SQL = "SELECT schedule, latency_s, generator_version FROM best_schedules WHERE task_key = ?"
_CHANGES = sa.select(tables.properties.c.value).filter_by(name="changes")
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
    schedule: dict[str, Any]
    latency_s: float
    generator_version: int


class Listed(NamedTuple):
    id: str
    name: str
    definition: dict[str, Any]
    target: AnyTarget
    latency_s: float
    generator_version: int
    measured_at: float


class WouldWaitError(Exception):
    pass


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._impatient: sqlite3.Connection | None = None

    def stored(self, keys: Sequence[str]) -> dict[str, Stored]:
        with self._database.reading() as connection:
            rows = connection.execute(_STORED_AMONG, {"keys": keys})
            return {key: Stored(*values) for key, *values in rows}

    def stored_at_once(self, key: str) -> Stored | None:
        """For one thread that must never block. It raises WouldWaitError if `stored` is needed."""
        if not self._database.path or self._database.is_frozen:
            raise WouldWaitError
        try:
            if self._impatient is None:
                self._impatient = sqlite3.connect(self._database.path, 0, check_same_thread=False)
            rows = self._impatient.execute(_STORED_SQL, (key,)).fetchall()
        except sqlite3.Error:
            raise WouldWaitError from None
        return Stored(json.loads(rows[0][0]), *rows[0][1:]) if rows else None

    def close(self) -> None:
        if self._impatient:
            self._impatient.close()

    def changes(self) -> int:
        """While this stays the same, so does every lookup's answer."""
        with self._database.reading() as connection:
            return int(connection.scalar(_CHANGES) or 0)

    def latest(
        self, before: tuple[float, str] | None, limit: int, name: str = "", target_key: str = ""
    ) -> list[Listed]:
        """`before` is the time and id of the last result of the previous page."""
        order = _best.c.measured_at, _best.c.task_key
        query = (
            stored_tasks()
            .join(_best)
            .add_columns(_best.c.latency_s, _best.c.generator_version, order[0])
        )
        if before:
            query = query.where(sa.tuple_(*order) < before)
        if name:
            query = query.where(tables.workloads.c.name.icontains(name, autoescape=True))
        if target_key:
            query = query.where(tables.tasks.c.target_key == target_key)
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(*map(sa.desc, order)).limit(limit)).all()
        return [
            Listed(row.key, row.name, row.definition, target_of(row), *row[-3:]) for row in rows
        ]

    def task(self, key: str) -> Task | None:
        with self._database.reading() as connection:
            row = connection.execute(stored_tasks().where(tables.tasks.c.key == key)).first()
        return task_of(row) if row else None

    def trials(self, after: int, limit: int, **owner: str) -> list[dict[str, Any]]:
        """Those of a `job_id` or a `task_key`, oldest first."""
        query = sa.select(*(_trials.c[field] for field in _TRIAL_FIELDS)).filter_by(**owner)
        with self._database.reading() as connection:
            rows = connection.execute(
                query.where(_trials.c.id > after).order_by(_trials.c.id).limit(limit)
            )
            return [dict(row) for row in rows.mappings()]

    def targets(self) -> list[AnyTarget]:
        """The workers' hardware, and all that anything was tuned for."""
        query = sa.select(tables.targets.c.description).order_by(tables.targets.c.key)
        with self._database.reading() as connection:
            stored = [target_from_json(description) for description in connection.scalars(query)]
        present = (worker.target for worker in live_workers(self._database))
        return list({target.key: target for target in (*stored, *present)}.values())

    def forget(self, key: str) -> bool:
        """Drops a task's result and its trials, as after measuring on a faulty machine."""
        with self._database.writing() as connection:
            if (
                is_there := connection.execute(sa.delete(_best).filter_by(task_key=key)).rowcount
                == 1
            ):
                connection.execute(sa.delete(_trials).filter_by(task_key=key))
                count_change(connection)
            return is_there
