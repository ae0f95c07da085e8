"""Checks a kernel that was chosen inside a model, times it alone and stores it as any other trial."""

import logging
import time

from db.results import Best, Results
from measure.cases import reference_estimate_s
from measure.measuring import Measuring
from tensor_ir.disturbance import is_disturbed
from tensor_ir.errors import TuningError, WorkloadError
from tensor_ir.task import Task
from tensor_ir.trial import Trial
from tuner.answer import Answer

logger = logging.getLogger("tilewright")

_COMPILING_AND_TIMING_S = 0.15


def storing_estimate_s(task: Task) -> float:
    return _COMPILING_AND_TIMING_S + reference_estimate_s(task.workload.program)


def store(
    answer: Answer, is_choice: bool, results: Results, measurer: Measuring, seconds: float
) -> Answer | None:
    """Gives the answer as a checked one, or None if it fails or takes more than so many seconds.

    It becomes the task's result if that has none to trust. One that `is_choice` has beaten what a
    lookup gives, and models use it from now on.
    """
    task, schedule = answer.task, answer.schedule
    known = (
        trial
        for trial in results.trials(task)
        if trial.schedule == schedule and not is_disturbed(trial.latency_s)
    )
    trial = next(known, None) or _new_trial(answer, results, measurer, seconds)
    if not (trial and trial.latency_s):
        return None
    best = results.best(task)
    is_cleaner = best and is_disturbed(best.latency_s) and not is_disturbed(trial.latency_s)
    if best is None or best.is_stale or is_cleaner:
        results.publish(task, Best(schedule, trial.latency_s), best)
    if is_choice:
        results.choose_for_models(task, schedule)
    return Answer(task, schedule, "exact", trial.latency_s)


def _new_trial(
    answer: Answer, results: Results, measurer: Measuring, seconds: float
) -> Trial | None:
    if seconds <= 0:
        return None
    task = answer.task
    try:
        measurer.load(task.workload.program)
        measurer.start()
        trials = list(measurer.measure([answer.schedule], time.monotonic() + seconds))
    except (TuningError, WorkloadError) as error:
        logger.warning("%s stays as it was: %s", task.workload.name, error)
        measurer.stop()
        return None
    results.register(task)
    results.add_trials(task, trials)
    for failed in (trial for trial in trials if not trial.latency_s):
        logger.warning("A kernel for %s was rejected: %s", task.workload.name, failed.detail)
    return next(iter(trials), None)
