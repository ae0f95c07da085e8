"""Tunes one task from start to end, here or on a fleet."""

import logging
import time
from collections.abc import Callable

from codegen.cuda.compiler import import_nvrtc
from db.results import Results
from measure.measurer import require_memory
from measure.measuring import Measuring
from tensor_ir.errors import TargetError
from tensor_ir.targets.gpu import GpuTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import AnyTarget, Task, require_hardware
from tuner.budget import Budget
from tuner.driver import Driver
from tuner.local_site import local_measurer
from tuner.outcome import Outcome, Progress
from tuner.signals import ending_in_order
from tuner.training.refreshing import refresh_if_due
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_MAX_REFRESH_S = 10


def require_tuning_hardware(target: AnyTarget) -> None:
    require_hardware(target, "tune")
    if target.threads > (cores := host_target().cores):
        raise TargetError(
            f"cannot tune for {target.threads} threads: this process may use {cores} "
            f"core(s); set threads to at most {cores}"
        )
    if isinstance(target, GpuTarget):
        import_nvrtc()
        if target != (device := host_gpu()):  # the times would be stored under the wrong name
            raise TargetError(
                f"cannot tune for {target.name} on {device.name}; use the target cuda"
            )


def require_tunable(task: Task) -> None:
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
    """`started` is the `time.monotonic()` at which the budget began, if that was earlier."""
    started = started or time.monotonic()
    if measurer is None:
        require_tunable(task)
    compare_numpy &= not isinstance(task.target, GpuTarget)
    turns = Turns()
    with (
        ending_in_order(),
        measurer or local_measurer(task.workload.program, task.target) as measuring,
    ):
        driver = Driver(task, results, measuring, seed, progress, turns=turns)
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


def refresh_within(budget: Budget, started: float, results: Results, target: AnyTarget) -> None:
    """Retrains the database's model if that is due, and fits in what a run may overshoot."""
    spare_s = started + budget.allowance_s - time.monotonic()
    refresh_if_due(results.learning, target.kind, min(spare_s / 2, _MAX_REFRESH_S))
