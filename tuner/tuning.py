"""Tunes one task from start to end, here or on a fleet."""

import time
from collections.abc import Callable

from codegen.cuda.compiler import import_nvrtc
from db.results import Results
from measure.local import local_measurer
from measure.measurer import require_memory
from measure.measuring import Measuring
from search_space.errors import TargetError
from search_space.gpu.host import host_gpu
from search_space.gpu.target import GpuTarget
from search_space.host import host_target
from search_space.task import AnyTarget, Task, require_hardware
from tuner.budget import Budget
from tuner.driver import Driver
from tuner.outcome import Outcome, Progress
from tuner.training.refreshing import refresh_if_due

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
    with measurer or local_measurer(task.workload.program, task.target) as measuring:
        driver = Driver(task, results, measuring, seed, progress)
        outcome = driver.run(budget, started, compare_numpy=compare_numpy)
    if outcome.ending != "interrupted":
        refresh_within(budget, started, results, task.target)
    return outcome


def refresh_within(budget: Budget, started: float, results: Results, target: AnyTarget) -> None:
    """Retrains the database's model if that is due, and fits in what a run may overshoot."""
    spare_s = started + budget.allowance_s - time.monotonic()
    refresh_if_due(results.learning, target.kind, min(spare_s / 2, _MAX_REFRESH_S))
