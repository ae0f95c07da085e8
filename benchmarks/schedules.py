"""Tuned schedules to compare with, and their comparison in alternating rounds in one process."""

import json
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tilewright as tw
from measure.lock import machine_lock
from measure.measurer import Measurer
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload


def relative_speeds(
    workload: Workload, target: BaseTarget, schedules: Sequence[Schedule], seconds_each: float = 0.4
) -> list[float]:
    """Each one's speed over that of the first: the median of the rounds' ratios."""
    distinct = list(dict.fromkeys(schedules))
    with Measurer(workload.program, target) as measurer, machine_lock():
        rounds = measurer.race(distinct, seconds_each * len(distinct), math.inf)
    pairs = (zip(rounds[schedules[0]], rounds[schedule], strict=True) for schedule in schedules)
    return [statistics.median(first / own for first, own in paired) for paired in pairs]


def keep(task: Task, seconds: float, folder: Path, winner: Schedule) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _kept(task, seconds, folder).write_text(json.dumps(winner.to_json()))


def kept_tune(task: Task, seconds: float, folder: Path, seed: int = 0) -> Schedule:
    """The winner of a tune from an empty database. A later call takes it from the folder."""
    if not (kept := _kept(task, seconds, folder)).exists():
        with tempfile.TemporaryDirectory() as empty:
            db = Path(empty) / "tune.db"
            tuned = tw.tune(task.workload, seconds, target=task.target, seed=seed, db=db)
        keep(task, seconds, folder, tuned.schedule)
    return Schedule.from_json(json.loads(kept.read_text()))


def _kept(task: Task, seconds: float, folder: Path) -> Path:
    return folder / f"{task.key}-{seconds:g}s.json"
