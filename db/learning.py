"""What the cost model is trained from, and the trained models."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.connection import Database
from db.rows import count_change, is_kind, stored_tasks, task_of
from search_space.schedule import Schedule
from search_space.task import Task
from search_space.trial import Status

_trials = tables.trials
_TEACHES = (_trials.c.generator_version == GENERATOR_VERSION) & (
    _trials.c.status != Status.DUPLICATE.value
)


class Lesson(NamedTuple):
    """A trial, as far as training needs it."""

    id: int
    latency_s: float | None
    features: bytes | None  # None unless stored in the layout that was asked for


class StoredModel(NamedTuple):
    """`trained_to` and `tried_to` are the last trial that it saw, and that a challenger saw."""

    description: dict[str, Any] | None = None
    ubjson: bytes | None = None
    trained_to: int = 0
    tried_to: int = 0


class Learning:
    def __init__(self, database: Database) -> None:
        self._database = database

    def count(self, kind: str, after: int = 0) -> int:
        """The trials on this kind of hardware that are later than trial `after`."""
        return self._count(kind, _trials.c.id > after)

    def count_without_features(self, kind: str, layout: int) -> int:
        return self._count(kind, _trials.c.feature_layout.is_distinct_from(layout))

    def _count(self, kind: str, condition: sa.ColumnElement[bool]) -> int:
        keys = sa.select(tables.tasks.c.key).join(tables.targets).where(is_kind(kind))
        query = sa.select(sa.func.count()).where(_TEACHES, condition, _trials.c.task_key.in_(keys))
        with self._database.reading() as connection:
            return connection.scalar(query) or 0

    def lessons(self, kind: str, layout: int) -> Iterator[tuple[Task, list[Lesson]]]:
        """Task by task, each in a transaction of its own, so that tuning goes on meanwhile."""
        with self._database.reading() as connection:
            rows = connection.execute(
                stored_tasks().where(is_kind(kind)).order_by(tables.tasks.c.key)
            ).all()
        features = sa.case((_trials.c.feature_layout == layout, _trials.c.features))
        query = sa.select(_trials.c.id, _trials.c.latency_s, features).where(_TEACHES)
        for row in rows:
            with self._database.reading() as connection:
                found = connection.execute(query.filter_by(task_key=row.key).order_by(_trials.c.id))
                lessons = [Lesson(*trial) for trial in found]
            if lessons and (task := task_of(row)):
                yield task, lessons

    def schedules(self, task: Task) -> dict[int, Schedule]:
        """By the trial's id."""
        query = (
            sa.select(_trials.c.id, _trials.c.schedule).where(_TEACHES).filter_by(task_key=task.key)
        )
        with self._database.reading() as connection:
            return {row.id: Schedule.from_json(row.schedule) for row in connection.execute(query)}

    def set_features(self, features: Mapping[int, bytes], layout: int) -> None:
        update = sa.update(_trials).where(_trials.c.id == sa.bindparam("trial"))
        rows = [{"trial": n, "features": f, "feature_layout": layout} for n, f in features.items()]
        if rows:
            with self._database.writing() as connection:
                connection.execute(update, rows)

    def model_description(self, kind: str) -> dict[str, Any] | None:
        """Enough to tell whether a model that is already loaded still stands."""
        query = sa.select(tables.models.c.description).filter_by(kind=kind)
        with self._database.reading() as connection:
            description: dict[str, Any] | None = connection.scalar(query)
        return description

    def model(self, kind: str) -> StoredModel:
        columns = (tables.models.c[name] for name in StoredModel._fields)
        with self._database.reading() as connection:
            row = connection.execute(sa.select(*columns).filter_by(kind=kind)).first()
        return StoredModel(*row) if row else StoredModel()

    def set_model(self, kind: str, model: StoredModel) -> None:
        with self._database.writing() as connection:
            connection.execute(sa.delete(tables.models).filter_by(kind=kind))
            connection.execute(sa.insert(tables.models).values(kind=kind, **model._asdict()))
            count_change(connection)
