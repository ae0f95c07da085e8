"""What the cost model is trained from, and the trained models."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.connection import Database
from db.damage import Row, passing_over_damaged_pages, require, select_whole
from db.readers import read_model_description
from db.rows import count_change, is_kind, stored_tasks, task_of, whole_task_row
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tensor_ir.trial import Status

_trials = tables.trials
_TEACHES = sa.and_(
    _trials.c.generator_version == GENERATOR_VERSION,
    _trials.c.status != Status.DUPLICATE.value,
    ~_trials.c.is_disturbed,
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


def _lesson(row: Row) -> Lesson:
    require(row.latency_s is None or row.latency_s > 0, "its latency is not positive")
    return Lesson._make(row)


def _model(row: Row) -> StoredModel:
    return StoredModel(read_model_description(row), row.ubjson, row.trained_to, row.tried_to)


class Learning:
    def __init__(self, database: Database) -> None:
        self._database = database

    def count(self, kind: str, after: int = 0) -> int:
        """The trials on this kind of hardware that are later than trial `after`."""
        return self._count(kind, _trials.c.id > after)

    def count_without_features(self, kind: str, layout: int) -> int:
        return self._count(kind, _trials.c.feature_layout.is_distinct_from(layout))

    def _count(self, kind: str, condition: sa.ColumnElement[bool]) -> int:
        with self._database.reading() as connection:
            keys = sa.select(tables.tasks.c.key).where(is_kind(connection, kind))
            query = sa.select(sa.func.count()).where(_TEACHES, condition)
            return connection.scalar(query.where(_trials.c.task_key.in_(keys))) or 0

    def lessons(self, kind: str, layout: int) -> Iterator[tuple[Task, list[Lesson]]]:
        """Task by task, each in a transaction of its own, so that tuning goes on meanwhile."""
        with self._database.reading() as connection:
            tasks = stored_tasks().where(is_kind(connection, kind)).order_by(tables.tasks.c.key)
            rows = select_whole(connection, tasks, whole_task_row, "task")
        features = sa.case((_trials.c.feature_layout == layout, _trials.c.features))
        query = sa.select(_trials.c.id, _trials.c.latency_s, features).where(_TEACHES)
        for row in rows:
            with self._database.reading() as connection:
                own = query.filter_by(task_key=row.key).order_by(_trials.c.id)
                lessons = select_whole(connection, own, _lesson, "trial")
            if lessons and (task := task_of(row)):
                yield task, lessons

    def schedules(self, task: Task) -> dict[int, Schedule]:
        """By the trial's id."""
        query = (
            sa.select(_trials.c.id, _trials.c.schedule).where(_TEACHES).filter_by(task_key=task.key)
        )
        with self._database.reading() as connection:
            return dict(
                select_whole(
                    connection, query, lambda r: (r.id, Schedule.from_json(r.schedule)), "trial"
                )
            )

    def set_features(self, features: Mapping[int, bytes], layout: int) -> None:
        update = sa.update(_trials).where(_trials.c.id == sa.bindparam("trial"))
        rows = [{"trial": n, "features": f, "feature_layout": layout} for n, f in features.items()]
        if rows:
            with self._database.writing() as connection:
                connection.execute(update, rows)

    def model_description(self, kind: str) -> dict[str, Any] | None:
        """Enough to tell whether a model that is already loaded still stands."""
        query = sa.select(tables.models.c.kind, tables.models.c.description).filter_by(kind=kind)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            found = select_whole(connection, query, read_model_description, "cost model")
            return found[0] if found else None
        return None

    def model(self, kind: str) -> StoredModel:
        query = sa.select(tables.models).filter_by(kind=kind)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            return next(iter(select_whole(connection, query, _model, "cost model")), StoredModel())
        return StoredModel()

    def set_model(self, kind: str, model: StoredModel) -> None:
        with self._database.writing() as connection:
            connection.execute(sa.delete(tables.models).filter_by(kind=kind))
            connection.execute(sa.insert(tables.models).values(kind=kind, **model._asdict()))
            count_change(connection)
