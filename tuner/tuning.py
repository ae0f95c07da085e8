"""Tunes one task from start to end, here or on a fleet."""

import logging
import time
from collections.abc import Callable

from db.results import Results
from measure.measurer import require_memory
from measure.measuring import Measuring
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tuner.backends import backend_for
from tuner.budget import Budget
from tuner.outcome import Outcome, Progress
from tuner.ranges.driver import driver_for
from tuner.signals import ending_in_order
from tuner.training.refreshing import refresh_if_due
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_MAX_REFRESH_S = 10


def require_tuning_hardware(target: BaseTarget) -> None:
    """Raises TargetError unless this machine can tune for the target."""
    backend_for(target).require_tunable(target)


def require_tunable(task: Task) -> None:
    """Refuses a task for which this machine lacks the hardware or the memory."""
    require_tuning_hardware(task.target)
    require_memory(task.workload.program)


def tune_task(
    task: Task,
    budget: Budget,
    results: Results,
    *,
    seed: int = 0,
    progress: Callable[[Progress], object] | None = None,
    started: float | None = None,
    compare_numpy: bool = False,
    measurer: Measuring | None = None,
) -> Outcome:
    """Searches for a task within a budget, and stores what it finds.

    `started` is the `time.monotonic()` at which the budget began, if that was earlier. Without a
    `measurer`, this machine measures.
    """
    started = started or time.monotonic()
    if measurer is None:
        require_tunable(task)
    backend = backend_for(task.target)
    compare_numpy &= backend.races_numpy and not task.workload.program.is_loops
    turns = Turns()
    with (
        ending_in_order(),
        measurer or backend.measurer(task.workload.program, task.target) as measuring,
    ):
        driver = driver_for(task)(task, results, measuring, seed, progress, turns=turns)
        outcome = driver.run(budget, started, compare_numpy=compare_numpy)
    if outcome.ending != "interrupted":
        if outcome.answer.is_disturbed:
            logger.warning(disturbance_warning(task.workload.name))
        refresh_within(budget, started + turns.waited_s, results, task.target)
    return outcome


def disturbance_warning(names: str) -> str:
    return (
        f"The machine was busy, so the latency of {names} is marked as disturbed and may be far "
        f"too high. Tuning again on a quiet machine replaces it."
    )


def refresh_within(budget: Budget, started: float, results: Results, target: BaseTarget) -> None:
    """Retrains the database's model if that is due, and fits in what a run may overshoot."""
    spare_s = started + budget.allowance_s - time.monotonic()
    refresh_if_due(results.learning, target.kind, min(spare_s / 2, _MAX_REFRESH_S))
