"""The steps of the GPU check that tune, and that save the trials.

They import the database and the cost model only when they run, so that the earlier steps work on a
machine without those.
"""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

from measure.gpu.measurer import GpuMeasurer
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tuner.units import format_seconds

_SHOWN_FAILURES = 8
_measurers: list[
    GpuMeasurer
] = []  # one serves all steps of a process, as its children start slowly


def tune(work: dict[str, Any], seconds: float, db: str) -> str:
    """Tunes a workload, and logs how the search went."""
    from db.connection import Database
    from db.results import Results
    from tuner.budget import Budget
    from tuner.driver import Driver
    from tuner.outcome import Progress

    started, task = time.monotonic(), Task.parse(work, host_gpu())
    if not _measurers:
        _measurers.append(GpuMeasurer(task.workload.program, task.target))
    gains: list[Progress] = []

    def note(progress: Progress) -> None:
        if progress.best_s and (not gains or progress.best_s != gains[-1].best_s):
            gains.append(progress)

    with Database(db) as database:
        results = Results(database)
        outcome = Driver(task, results, _measurers[0], progress=note).run(Budget(seconds), started)
        _log_failures(results.trials(task))
    for gain in gains:
        print(f"{gain.elapsed_s:5.1f} s, trial {gain.trials}: {format_seconds(gain.best_s or 0)}")
    print(f"It ended by {outcome.ending}. Seconds: {json.dumps(outcome.breakdown_s)}")
    counts = ", ".join(f"{count} {status}" for status, count in outcome.statuses.most_common())
    return f"{format_seconds(outcome.answer.latency_s or 0)} after these trials: {counts}"


def _log_failures(trials: list[Trial]) -> None:
    """Prints the commonest failures, each with one of its schedules."""
    harmless = (Status.OK, Status.DUPLICATE, Status.REJECTED)
    failed = [(f"{t.status}: {t.detail}", t.schedule) for t in trials if t.status not in harmless]
    for cause, count in Counter(cause for cause, _ in failed).most_common(_SHOWN_FAILURES):
        print(f"{count} {cause}\n{json.dumps(dict(failed)[cause].to_json())}")


def save_trials(db: Path, path: Path) -> str:
    """Writes the database's trials as an archive, which the shipped cost model can be trained on."""
    from db.connection import Database
    from db.results import Results
    from tuner.training.archive import stored_trials, write_archive

    with Database(db) as database:
        measured = stored_trials(Results(database), host_gpu().kind)
    write_archive(path, measured)
    return f"{sum(len(one.trials) for one in measured)} in {path.name} and {db.name}"
