"""Reads and writes measured trials as compressed JSON Lines, with one task on each line.

An archive holds schedules and no features, so it outlives a change to the features.
"""

import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from codegen import GENERATOR_VERSION
from cost_model.features import FEATURE_LAYOUT
from db.results import Results
from tensor_ir.canonical import describe
from tensor_ir.schedule import Schedule
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tensor_ir.workload import Workload

Measured: TypeAlias = tuple[Task, list[Trial]]

_LATENCY_DIGITS = 4  # that an archive keeps


def read_archive(path: Path) -> list[Measured]:
    """Reads the archived tasks and their trials, except those that another generator measured."""
    tasks = []
    for line in lzma.decompress(path.read_bytes()).splitlines() if path.exists() else []:
        entry = json.loads(line)
        if entry["generator_version"] == GENERATOR_VERSION:
            workload = Workload.from_definition(entry["name"], entry["definition"])
            trials = [
                Trial(Schedule.from_json(schedule), Status(status), latency_s)
                for schedule, status, latency_s in entry["trials"]
            ]
            tasks.append((Task(workload, resolve_target(entry["target"])), trials))
    return tasks


def write_archive(path: Path, measured: Iterable[Measured]) -> None:
    """Writes these tasks in the order of their names, with their trials but for duplicates."""
    lines = []
    for task, trials in sorted(measured, key=lambda pair: pair[0].workload.name):
        entry = {
            "name": task.workload.name,
            "definition": describe(task.workload.program),
            "target": task.target.to_json(),
            "generator_version": GENERATOR_VERSION,
            "trials": [
                [trial.schedule.to_json(), trial.status, _rounded_s(trial.latency_s)]
                for trial in trials
                if trial.status is not Status.DUPLICATE
            ],
        }
        lines.append(json.dumps(entry, separators=(",", ":")) + "\n")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(lzma.compress("".join(lines).encode()))


def stored_trials(results: Results, kind: str) -> list[Measured]:
    """Gives a database's tasks for one kind of hardware, each with its trials."""
    tasks = [task for task, _ in results.learning.lessons(kind, FEATURE_LAYOUT)]
    return [(task, results.trials(task)) for task in tasks]


def _rounded_s(latency_s: float | None) -> float | None:
    return None if latency_s is None else float(f"{latency_s:.{_LATENCY_DIGITS}g}")
