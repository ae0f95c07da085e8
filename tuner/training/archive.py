"""Reads and writes measured trials as compressed JSON Lines, with one task on each line.

An archive holds schedules and no features, so it outlives a change to the features.
"""

import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from codegen import GENERATOR_VERSION
from cost_model.conditions import USUAL_CONDITIONS, Conditions
from cost_model.features import FEATURE_LAYOUT
from db.results import Results
from tensor_ir.canonical import describe
from tensor_ir.schedule import Schedule
from tensor_ir.targets.calibration import Calibration
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tensor_ir.workload import Workload
from tuner.collector import collector_paused

_LATENCY_DIGITS = 4  # that an archive keeps


class Measured(NamedTuple):
    """The trials of one task, and the conditions that they ran under."""

    task: Task
    trials: list[Trial]
    conditions: Conditions = USUAL_CONDITIONS


@collector_paused()
def read_archive(path: Path) -> list[Measured]:
    """Reads the archived tasks and their trials, except those that another generator measured.

    A task with no trials is left out too. A run writes one when all of its timings were disturbed.
    """
    lines = lzma.decompress(path.read_bytes()).splitlines() if path.exists() else []
    entries = map(json.loads, lines)
    return [
        _measured(entry)
        for entry in entries
        if entry["generator_version"] == GENERATOR_VERSION and entry["trials"]
    ]


def write_archive(path: Path, measured: Iterable[Measured]) -> None:
    """Writes these tasks in the order of their names, with their trials but for duplicates."""
    lines = map(_line, sorted(measured, key=lambda one: one.task.workload.name))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(lzma.compress(b"".join(lines)))


def append_to_archive(path: Path, measured: Measured) -> None:
    """Adds one task in a compressed stream of its own, so that a run can be stopped at any time."""
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(lzma.compress(_line(measured)))


def merged(measured: Iterable[Measured]) -> list[Measured]:
    """Joins the trials of each task. Of two trials of one schedule, the later is kept."""
    tasks: dict[tuple[str, bool], tuple[Measured, dict[Schedule, Trial]]] = {}
    for one in measured:
        _, known = tasks.setdefault((one.task.key, one.conditions.has_cold_weights), (one, {}))
        known.update((trial.schedule, trial) for trial in one.trials)
    return [first._replace(trials=list(known.values())) for first, known in tasks.values()]


def stored_trials(results: Results, kind: str) -> list[Measured]:
    """Gives a database's tasks for one kind of hardware, each with its trials."""
    tasks = [task for task, _ in results.learning.lessons(kind, FEATURE_LAYOUT)]
    return [Measured(task, results.trials(task)) for task in tasks]


def _measured(entry: dict[str, Any]) -> Measured:
    workload = Workload.from_definition(entry["name"], entry["definition"])
    trials = [
        Trial(Schedule.from_json(schedule), Status(status), latency_s)
        for schedule, status, latency_s in entry["trials"]
    ]
    calibration = Calibration.from_json(entry["calibration"]) if "calibration" in entry else None
    conditions = Conditions(calibration, entry.get("has_cold_weights", False))
    return Measured(Task(workload, resolve_target(entry["target"])), trials, conditions)


def _line(measured: Measured) -> bytes:
    task, trials, (calibration, has_cold_weights) = measured
    entry = {
        "name": task.workload.name,
        "definition": describe(task.workload.program),
        "target": task.target.to_json(),
        **({"calibration": calibration.to_json()} if calibration else {}),
        **({"has_cold_weights": True} if has_cold_weights else {}),
        "generator_version": GENERATOR_VERSION,
        "trials": [
            [trial.schedule.to_json(), trial.status, _rounded_s(trial.latency_s)]
            for trial in trials
            if trial.status is not Status.DUPLICATE
        ],
    }
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def _rounded_s(latency_s: float | None) -> float | None:
    return None if latency_s is None else float(f"{latency_s:.{_LATENCY_DIGITS}g}")
