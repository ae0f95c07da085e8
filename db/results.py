"""Stores and reads the trials, best schedules and rooflines that tuning and lookups use."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.claims import Claim
from db.connection import Database
from db.damage import Row, passing_over_damaged_pages, select_whole
from db.learning import Learning
from db.names import index_result
from db.readers import (
    BEST,
    read_best_latency,
    read_best_schedule,
    read_roofline,
    read_trial,
    require_legal,
    was_tried,
)
from db.rows import (
    count_change,
    insert_new,
    insert_task,
    is_kind,
    size_of,
    stored_tasks,
    target_of,
    task_of,
    whole_task_row,
)
from tensor_ir.canonical import describe
from tensor_ir.disturbance import best_first, is_disturbed
from tensor_ir.errors import ScheduleError
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.trial import Roofline, Trial

_MODEL_CHOICE = "the fastest inside a model"  # the detail of such a trial, which exports keep
_TASKS_AT_ONCE = 50  # in one transaction, for which all other writers wait
_RELATIVES = 150  # the most winners that `family` gives of larger workloads, and of smaller ones


@dataclass(frozen=True)
class Best:
    """A task's result: its best schedule, with the latency that was measured for it."""

    schedule: Schedule
    latency_s: float
    generator_version: int = GENERATOR_VERSION

    @property
    def is_stale(self) -> bool:
        """Whether it was measured on code that this release no longer generates."""
        return self.generator_version != GENERATOR_VERSION


class Winner:
    """A task's best schedule. Its workload is parsed only if it is wanted."""

    def __init__(self, row: Row) -> None:
        self._row, self.target = whole_task_row(row), target_of(row)
        self.input_shapes: list[list[int]] = [shape for _, shape, *_ in row.definition["inputs"]]

    @property
    def schedule(self) -> Schedule:
        return Schedule.from_json(self._row.schedule)

    def task(self) -> Task | None:
        """Gives None if the workload or the schedule cannot be read."""
        with suppress(ScheduleError):
            return task_of(self._row) if self.schedule else None
        return None


class Note(NamedTuple):
    """What the cost model made of a trial: its features, and the latency that it predicted."""

    features: bytes | None = None
    feature_layout: int | None = None
    predicted_s: float | None = None


class Results:
    """The store of trials, winners and rooflines.

    With a `claim`, new trials belong to that job, and every write checks that the job is still
    held.
    """

    def __init__(self, database: Database, claim: Claim | None = None) -> None:
        self._database, self.learning, self._claim = database, Learning(database), claim
        self._writing = claim.writing if claim else database.writing
        self._damaged_trials: list[Row] = []  # they would keep their schedules from being stored

    def register(self, *tasks: Task) -> None:
        """Stores what identifies each task, and its names. Call this before storing anything else."""
        for start in range(0, len(tasks), _TASKS_AT_ONCE):
            with self._writing() as connection:
                for task in tasks[start : start + _TASKS_AT_ONCE]:
                    insert_task(connection, task)

    def add_trials(self, task: Task, trials: Sequence[Trial], notes: Sequence[Note] = ()) -> None:
        """Stores trials in one transaction. A schedule that is already stored keeps its record."""
        job = {"job_id": self._claim and self._claim.job_id, "created_at": time.time()}
        rows = [
            trial_row(task, trial) | job | note._asdict()
            for trial, note in zip(trials, notes or [Note()] * len(trials), strict=True)
        ]
        with self._writing() as connection:
            while self._damaged_trials:
                damaged = self._damaged_trials.pop()
                connection.execute(sa.delete(tables.trials).filter_by(id=damaged.id))
            insert_new(connection, tables.trials, rows)
            if self._claim:
                self._claim.forgive(connection)

    def trials(self, task: Task) -> list[Trial]:
        """Gives the task's trials that this release's generator made, oldest first."""
        query = sa.select(tables.trials).filter_by(**_current(task)).order_by(tables.trials.c.id)
        with self._database.reading() as connection:
            return select_whole(
                connection, query, read_trial, "trial", damaged=self._damaged_trials
            )

    def count_trials(self, task: Task) -> int:
        query = sa.select(sa.func.count()).select_from(tables.trials).filter_by(**_current(task))
        with self._database.reading() as connection:
            return connection.scalar(query) or 0

    def best(self, task: Task) -> Best | None:
        with passing_over_damaged_pages(), self._database.reading() as connection:
            return stored_best(connection, task)
        return None

    def model_choice(self, task: Task) -> Trial | None:
        """Gives the trial that last proved the fastest inside a model, if one did."""
        query = sa.select(tables.trials).filter_by(**_current(task), detail=_MODEL_CHOICE)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            chosen = select_whole(connection, query, read_trial, "trial")
            return next((trial for trial in chosen if trial.latency_s), None)
        return None

    def choose_for_models(self, task: Task, schedule: Schedule | None) -> None:
        """Marks a stored trial as the task's `model_choice`, in place of any other. None marks none."""
        own = sa.update(tables.trials).filter_by(**_current(task))
        with self._writing() as connection:
            connection.execute(own.filter_by(detail=_MODEL_CHOICE).values(detail=""))
            if schedule:
                chosen = own.filter_by(schedule_key=schedule.key)
                connection.execute(chosen.values(detail=_MODEL_CHOICE))
            count_change(connection)

    def family(self, task: Task) -> list[Winner]:
        """Gives the winners of the same computation at other sizes, or on other hardware.

        The hardware is of the task's own kind. Of a large family, it gives only those that are
        closest in their total size.
        """
        size, own = tables.workloads.c.size, size_of(describe(task.workload.program))
        query = (
            stored_tasks().join(tables.best_schedules).add_columns(tables.best_schedules.c.schedule)
        )
        is_related = tables.workloads.c.family_key == task.workload.family_key
        query = query.where(is_related, tables.tasks.c.key != task.key)
        sides = (
            query.where(size >= own).order_by(size),
            query.where(size < own).order_by(size.desc()),
        )
        found: list[Winner] = []
        with passing_over_damaged_pages(), self._database.reading() as connection:
            same_kind = is_kind(connection, task.target.kind)
            for side in sides:
                closest = side.where(same_kind).order_by(tables.tasks.c.key)
                found += select_whole(connection, closest, Winner, "result", limit=_RELATIVES)
        return found

    def ranges_around(self, task: Task) -> list[Winner]:
        """Gives the winners on the task's target whose ranges might hold its sizes, the widest first."""
        workloads, tasks = tables.workloads, tables.tasks
        query = (
            stored_tasks()
            .join(tables.best_schedules)
            .add_columns(tables.best_schedules.c.schedule)
            .where(workloads.c.range_key == task.workload.range_key)
            .where(tasks.c.target_key == task.target.key, tasks.c.threads == task.target.threads)
            .order_by(workloads.c.size.desc(), tables.best_schedules.c.measured_at.desc())
        )
        with passing_over_damaged_pages(), self._database.reading() as connection:
            return select_whole(connection, query, Winner, "result", limit=_RELATIVES)
        return []

    def publish(self, task: Task, winner: Best, beaten: Best | None) -> Best:
        """Stores the winner in place of `beaten`, and gives the best that now stands.

        If another process has stored a third one meanwhile, the lower clean latency stays.
        """
        with self._writing() as connection:
            stored = stored_best(connection, task)
            if (
                stored
                and stored != beaten
                and not stored.is_stale
                and best_first(stored.latency_s) <= best_first(winner.latency_s)
            ):
                return stored
            connection.execute(sa.delete(tables.best_schedules).filter_by(task_key=task.key))
            values = {"schedule": winner.schedule.to_json()} | latency_columns(winner.latency_s)
            connection.execute(
                sa.insert(tables.best_schedules).values(
                    _current(task) | values | {"measured_at": time.time()}
                )
            )
            index_result(connection, task.key)
            count_change(connection)
        return winner

    def roofline(self, target: BaseTarget) -> Roofline | None:
        query = sa.select(tables.rooflines).filter_by(target_key=target.key, threads=target.threads)
        with passing_over_damaged_pages(), self._database.reading() as connection:
            return next(iter(select_whole(connection, query, read_roofline, "roofline")), None)
        return None

    def set_roofline(self, target: BaseTarget, roofline: Roofline) -> None:
        identity = {"target_key": target.key, "threads": target.threads}
        with self._writing() as connection:
            connection.execute(sa.delete(tables.rooflines).filter_by(**identity))
            calibration = {"calibration": roofline.calibration and roofline.calibration.to_json()}
            row = identity | asdict(roofline) | calibration
            connection.execute(sa.insert(tables.rooflines).values(row))


def _current(task: Task) -> dict[str, Any]:
    return {"task_key": task.key, "generator_version": GENERATOR_VERSION}


def latency_columns(latency_s: float | None) -> dict[str, Any]:
    return {"latency_s": latency_s and float(latency_s), "is_disturbed": is_disturbed(latency_s)}


def trial_row(task: Task, trial: Trial) -> dict[str, Any]:
    """Gives the columns of `trials` that follow from the task and the trial alone."""
    return _current(task) | {
        "schedule_key": trial.schedule.key,
        "schedule": trial.schedule.to_json(),
        "status": trial.status.value,
        **latency_columns(trial.latency_s),
        "code_key": trial.code_key,
        "detail": trial.detail.replace("\0", " "),  # which PostgreSQL cannot hold
    }


def stored_best(connection: sa.Connection, task: Task) -> Best | None:
    """Gives the task's result. A damaged one counts as none, so the next winner replaces it."""

    def read(row: Row) -> Best:
        best = Best(read_best_schedule(row), read_best_latency(row), row.generator_version)
        if not (best.is_stale or was_tried(connection, task.key, best.schedule)):
            require_legal(task, best.schedule)
        return best

    query = BEST.filter_by(task_key=task.key)
    return next(iter(select_whole(connection, query, read, "result")), None)
