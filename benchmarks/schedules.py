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
from search_space.schedule import Schedule
from search_space.task import AnyTarget, Task
from search_space.workload import Workload


def relative_speeds(
    workload: Workload, target: AnyTarget, schedules: Sequence[Schedule], seconds_each: float = 0.4
) -> list[float]:
    """Each one's speed over that of the first: the median of the rounds' ratios."""
    distinct = list(dict.fromkeys(schedules))
    with Measurer(workload.program, target) as measurer, machine_lock():
        rounds = measurer.race(distinct, seconds_each * len(distinct), math.inf)
    pairs = (zip(rounds[schedules[0]], rounds[schedule], strict=True) for schedule in schedules)
    return [statistics.median(first / own for first, own in paired) for paired in pairs]


def kept_tune(task: Task, seconds: float, folder: Path) -> Schedule:
    """The winner of a tune from an empty database. A later call takes it from the folder."""
    kept = folder / f"{task.key}-{seconds:g}s.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as empty:
            tuned = tw.tune(task.workload, seconds, target=task.target, db=Path(empty) / "tune.db")
        folder.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(tuned.schedule.to_json()))
    return Schedule.from_json(json.loads(kept.read_text()))
