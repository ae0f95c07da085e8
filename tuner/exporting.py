"""Lookups for an export format, and the folder of a whole batch's exports."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from codegen import GENERATOR_VERSION
from codegen.exports import export_files, obstacle, require_kind
from codegen.exports.subject import default_prefix
from db.results import Results
from tensor_ir.errors import InputError
from tensor_ir.task import Task
from tuner.answer import Answer
from tuner.lookup import lookup
from tuner.spaces import schedule_search, space_for
from tuner.training.refreshing import prior_for

MANIFEST, MANIFEST_VERSION = "manifest.json", 1
_EFFORT = 100


def lookup_for(
    format: str | None, task: Task, results: Results | None, may_predict: bool = True
) -> Answer:
    """Finds the best schedule that a format can express. If there is none, exporting the answer says why."""
    if format is not None:
        require_kind(format, task.target.kind)
    best = lookup(task, results, may_predict)
    if format is None or not (reason := obstacle(format, best.plan)):
        return best
    others = (
        answer for answer in _alternatives(best, results) if not obstacle(format, answer.plan)
    )
    other = next(others, None)
    return replace(other, origin={**(other.origin or {}), "passed_over": reason}) if other else best


def _alternatives(best: Answer, results: Results | None) -> Iterator[Answer]:
    """Only rewrites decide what a format can express, so this gives the best under each other choice."""
    task, seen = best.task, {best.schedule.rewrites}
    trials = sorted(results.trials(task) if results else [], key=lambda t: t.latency_s or math.inf)
    if task.workload.program.is_loops:  # where it is whether the kernel is Numba's own
        yield from (Answer(task, t.schedule, "exact", t.latency_s) for t in trials if t.latency_s)
        yield lookup(task, None)
        return
    for trial in trials:
        if trial.latency_s and trial.schedule.rewrites not in seen:
            seen.add(trial.schedule.rewrites)
            yield Answer(task, trial.schedule, "exact", trial.latency_s)
    space = space_for(task.workload.program, task.target)
    prior = prior_for(results, task.target)
    origin = {
        "model": prior.name,
        "model_id": prior.id,
        "has_trials_from_hardware": prior.knows(task.target.key),
    }
    for schedule in (
        *schedule_search(space, prior).ask(_EFFORT, int(_EFFORT / space.effort)),
        *space.seeds(),
    ):
        if schedule.rewrites not in seen:
            seen.add(schedule.rewrites)
            yield Answer(task, schedule, "predicted", origin=origin)


def library_files(answers: Sequence[tuple[Answer, int]], format: str) -> dict[str, str]:
    """Gives the files of a batch's exports, from its answers with their counts.

    A kernel that the format cannot express is listed in the manifest with the reason.
    """
    files: dict[str, str] = {}
    kernels: list[dict[str, Any]] = []
    for answer, count in answers:
        workload, taken = answer.task.workload, [kernel["prefix"] for kernel in kernels]
        prefix = default_prefix(workload)
        subject = answer.subject(f"{prefix}_{workload.key[:8]}" if prefix in taken else prefix)
        entry = {
            "name": workload.name,
            "count": count,
            "prefix": subject.prefix,
            "match": answer.match,
        }
        entry |= {
            "latency_s": answer.latency_s,
            "workload": workload.to_json(),
            "target": answer.task.target.to_json(),
        }
        try:
            files |= (own := export_files(subject, format))
            kernels.append(entry | {"files": list(own)})
        except InputError as error:
            kernels.append(entry | {"files": [], "error": str(error)})
    if headers := [name for name in files if name.endswith(".h")]:
        files["kernels.h"] = "".join(f'#include "{name}"\n' for name in headers)
    manifest = {
        "version": MANIFEST_VERSION,
        "format": format,
        "generator_version": GENERATOR_VERSION,
        "kernels": kernels,
    }
    return files | {MANIFEST: json.dumps(manifest, indent=2) + "\n"}


def write_files(files: dict[str, str], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
