"""Stores the trained cost models, and reads the trials that they are trained on."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.connection import Database
from db.damage import Row, passing_over_damaged_pages, require, select_whole
from db.readers import read_model_description, read_roofline
from db.rows import count_change, is_kind, stored_tasks, task_of, whole_task_row
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.calibration import Calibration
from tensor_ir.task import Task
from tensor_ir.trial import Status

_trials = tables.trials
_IS_TRAINABLE = sa.and_(
    _trials.c.generator_version == GENERATOR_VERSION,
    _trials.c.status != Status.DUPLICATE.value,
    ~_trials.c.is_disturbed,
)

# The definition is searched as text, since SQL's JSON functions would fail on one that is damaged.
_IS_TENSOR_PROGRAM = ~sa.cast(tables.workloads.c.definition, sa.Text).contains('"loops"')


class Lesson(NamedTuple):
    """The part of a trial that training needs. Its latency is None if it failed."""

    id: int
    latency_s: float | None
    features: bytes | None  # None unless stored in the layout that was asked for


class StoredModel(NamedTuple):
    """The trees that were trained for one kind of hardware, in XGBoost's UBJSON format.

    `trained_to` is the id of the last trial that they saw. `tried_to` is that of the last trial
    seen by a later model that was trained to replace them.
    """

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
    """The cost model's store.

    It sees only the trials worth training on: those of tensor programs and of this generator that
    are neither duplicates nor disturbed.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def count(self, kind: str, after: int = 0) -> int:
        """Counts the trials on this kind of hardware that are later than trial `after`."""
        return self._count(kind, _trials.c.id > after)

    def count_without_features(self, kind: str, layout: int) -> int:
        return self._count(kind, _trials.c.feature_layout.is_distinct_from(layout))

    def _count(self, kind: str, condition: sa.ColumnElement[bool]) -> int:
        with self._database.reading() as connection:
            keys = sa.select(tables.tasks.c.key).join(tables.workloads)
            keys = keys.where(is_kind(connection, kind), _IS_TENSOR_PROGRAM)
            query = sa.select(sa.func.count()).where(_IS_TRAINABLE, condition)
            return connection.scalar(query.where(_trials.c.task_key.in_(keys))) or 0

    def lessons(self, kind: str, layout: int) -> Iterator[tuple[Task, list[Lesson]]]:
        """Yields each task on this kind of hardware with its trials, oldest first.

        Each task is read in a transaction of its own, so that tuning goes on meanwhile.
        """
        with self._database.reading() as connection:
            tasks = stored_tasks().where(is_kind(connection, kind), _IS_TENSOR_PROGRAM)
            rows = select_whole(
                connection, tasks.order_by(tables.tasks.c.key), whole_task_row, "task"
            )
        features = sa.case((_trials.c.feature_layout == layout, _trials.c.features))
        query = sa.select(_trials.c.id, _trials.c.latency_s, features).where(_IS_TRAINABLE)
        for row in rows:
            with self._database.reading() as connection:
                own = query.filter_by(task_key=row.key).order_by(_trials.c.id)
                lessons = select_whole(connection, own, _lesson, "trial")
            if lessons and (task := task_of(row)):
                yield task, lessons

    def schedules(self, task: Task) -> dict[int, Schedule]:
        """Gives the schedules of the task's trials, keyed by the trial's id."""
        query = (
            sa.select(_trials.c.id, _trials.c.schedule)
            .where(_IS_TRAINABLE)
            .filter_by(task_key=task.key)
        )
        with self._database.reading() as connection:
            return dict(
                select_whole(
                    connection, query, lambda r: (r.id, Schedule.from_json(r.schedule)), "trial"
                )
            )

    def set_features(self, features: Mapping[int, bytes], layout: int) -> None:
        """Stores features, keyed by the trial's id, so that the next training can reuse them."""
        update = sa.update(_trials).where(_trials.c.id == sa.bindparam("trial"))
        rows = [{"trial": n, "features": f, "feature_layout": layout} for n, f in features.items()]
        if rows:
            with self._database.writing() as connection:
                connection.execute(update, rows)

    def calibration(self, target: BaseTarget) -> Calibration | None:
        """Gives what was measured of the hardware with this many threads, if anything."""
        query = sa.select(tables.rooflines).filter_by(target_key=target.key, threads=target.threads)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            for roofline in select_whole(connection, query, read_roofline, "roofline"):
                return roofline.calibration
        return None

    def model_description(self, kind: str) -> dict[str, Any] | None:
        """Reads only the description, which tells whether a loaded model is still current."""
        query = sa.select(tables.models.c.kind, tables.models.c.description).filter_by(kind=kind)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            found = select_whole(connection, query, read_model_description, "cost model")
            return found[0] if found else None
        return None

    def model(self, kind: str) -> StoredModel:
        """Gives the stored model, or an empty one if it is missing or damaged."""
        query = sa.select(tables.models).filter_by(kind=kind)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            return next(iter(select_whole(connection, query, _model, "cost model")), StoredModel())
        return StoredModel()

    def set_model(self, kind: str, model: StoredModel) -> None:
        with self._database.writing() as connection:
            connection.execute(sa.delete(tables.models).filter_by(kind=kind))
            connection.execute(sa.insert(tables.models).values(kind=kind, **model._asdict()))
            count_change(connection)
