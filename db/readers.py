"""Turns stored rows into values, and raises for a row that cannot be what was written.

Most keys are digests of their row's content, so they also serve as checksums.
"""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.damage import Row, require
from tensor_ir.canonical import digest
from tensor_ir.disturbance import Disturbed, disturbed_if
from tensor_ir.errors import DatabaseError
from tensor_ir.schedule import SCHEDULE_VERSION, Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.calibration import Calibration
from tensor_ir.targets.kinds import target_from_json
from tensor_ir.task import Task
from tensor_ir.trial import Roofline, Status, Trial

# A model's "footing" identifies what its trees were trained on top of.
_MODEL_FIELDS = {"footing": str, "sha256": str, "hardware": list, "trials": int}
_MOST_PLANNED = 4096
_planned: set[tuple[str, str]] = set()  # schedules that were found legal, by family and digest

_best, _trials = tables.best_schedules, tables.trials
BEST = sa.select(
    _best.c.task_key,
    _best.c.schedule,
    _best.c.latency_s,
    _best.c.generator_version,
    _best.c.is_disturbed,
)
_TRIED = sa.select(_trials.c.id).where(
    _trials.c.task_key == sa.bindparam("task"),
    _trials.c.generator_version == GENERATOR_VERSION,
    _trials.c.schedule_key == sa.bindparam("schedule"),
)


def check_definition(definition: Mapping[str, Any], workload_key: str) -> None:
    require(digest(definition) == workload_key, "its program does not match its key")


def read_target(description: Mapping[str, Any], key: str, threads: int | None = None) -> BaseTarget:
    """Gives the target of a stored description, checked against its key.

    The description has the thread count of whichever task came first, which `threads` replaces.
    """
    chosen = {"threads": threads} if threads is not None and "threads" in description else {}
    target = _target(json.dumps({**description, **chosen}))
    require(target.key == key, "its hardware does not match its key")
    return target


@functools.lru_cache(maxsize=256)
def _target(description: str) -> BaseTarget:
    return target_from_json(json.loads(description))


def require_task_key(row: Row) -> None:
    key = digest([row.workload_key, row.target_key, row.threads])
    require(key == row.key, "its workload, target and threads do not match its key")


def read_trial(row: Row) -> Trial:
    check_trial(row)
    schedule = Schedule.from_json(row.schedule)
    latency_s = disturbed_if(row.is_disturbed, row.latency_s)
    return Trial(schedule, Status(row.status), latency_s, row.code_key, row.detail)


def check_trial(row: Row) -> None:
    require(digest(row.schedule) == row.schedule_key, "its schedule does not match its key")
    require(row.latency_s is None or row.latency_s > 0, "its latency is not positive")
    Status(row.status)


def read_best_latency(row: Any) -> float:
    return Disturbed(row.latency_s) if row.is_disturbed else float(row.latency_s)


def read_best_schedule(row: Any) -> Schedule:
    """Gives the schedule of a stored result.

    One in a later release's format raises DatabaseError. It must not pass for damage, since a
    damaged result gets replaced.
    """
    if row.generator_version > GENERATOR_VERSION and row.schedule["version"] > SCHEDULE_VERSION:
        raise DatabaseError("the stored schedule is from a newer release; upgrade Tilewright")
    require(row.latency_s > 0, "its latency is not positive")
    return Schedule.from_json(row.schedule)


def was_tried(connection: sa.Connection, task_key: str, schedule: Schedule) -> bool:
    """Tells whether the task has a current trial of this schedule.

    This stands in for a checksum: a best schedule has no key of its own, but its trial has.
    """
    return bool(connection.scalar(_TRIED, {"task": task_key, "schedule": schedule.key}))


def require_legal(task: Task, schedule: Schedule) -> None:
    """Checks a best schedule whose trial is gone, by planning it.

    Planning takes longer than a lookup does, so a schedule that was legal for one workload is
    trusted for its whole family. Damage would have made a schedule that has not been seen before.
    """
    if (identity := (task.workload.family_key, schedule.key)) not in _planned:
        task.plan(schedule)
        if len(_planned) >= _MOST_PLANNED:
            _planned.clear()
        _planned.add(identity)


def read_roofline(row: Row) -> Roofline:
    require(min(row.float32_flops, row.memory_bytes_per_s) > 0, "its limits are not positive")
    calibration = None if row.calibration is None else Calibration.from_json(row.calibration)
    return Roofline(row.float32_flops, row.memory_bytes_per_s, calibration)


def check_model(row: Row) -> None:
    if description := read_model_description(row):
        checksum = hashlib.sha256(row.ubjson).hexdigest()
        require(checksum == description["sha256"], "its checksum is wrong")


def read_model_description(row: Row) -> dict[str, Any] | None:
    description: dict[str, Any] | None = row.description
    if description is not None:
        for name, kind in _MODEL_FIELDS.items():
            require(isinstance(description[name], kind), f"its {name} is unreadable")
        require(all(isinstance(key, str) for key in description["hardware"]), "a key is no text")
    return description
