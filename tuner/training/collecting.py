"""Measures the corpus on this machine, with a short search of each workload."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from cost_model.conditions import Conditions
from cost_model.prior import Prior, shipped_prior
from measure.cold import ColdMeasurer
from measure.lock import machine_lock
from measure.measurer import Measurer
from tensor_ir.disturbance import is_disturbed
from tensor_ir.errors import TuningError
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.calibration import Calibration
from tensor_ir.targets.cpu import Target
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tuner.spaces import exemplars, schedule_search, space_for
from tuner.training.archive import Measured
from tuner.training.corpus import Entry

_BATCH = 18  # candidates
# The search's effort for the first batch and for later ones. It is less than in tuning, since here
# poor candidates teach as much as good ones.
_FIRST_EFFORT, _EFFORT = 90, 60
_BATCH_TIMEOUT_S = 120
_SLOW_S_PER_TRIAL = 0.12  # a workload that takes longer than this gets no further batch


def collect(entries: Iterable[Entry], trials: int) -> Iterator[Measured]:
    """Measures about so many trials of each workload. The first are those that a lookup would favour."""
    calibrations: dict[Target, Calibration] = {}
    measurers: dict[bool, Measurer] = {}
    with ExitStack() as stack:
        for workload, threads, is_cold in entries:
            target = _host_with(threads)
            if target not in calibrations:
                stack.close()  # the measurers are for another target
                measurers.clear()
                calibrations = {target: calibration_of(Task(workload, target))}
            if is_cold not in measurers:
                kind = ColdMeasurer if is_cold else Measurer
                measurers[is_cold] = stack.enter_context(kind(workload.program, target))
            task, conditions = Task(workload, target), Conditions(calibrations[target], is_cold)
            with machine_lock():
                found = _search(task, conditions, measurers[is_cold], trials)
            yield Measured(task, found, conditions)


def task_of(entry: Entry) -> Task:
    """Gives the task as which this machine measures an entry of the corpus."""
    return Task(entry.workload, _host_with(entry.threads))


def _host_with(threads: int) -> Target:
    machine = host_target()
    return machine.with_threads(min(threads, machine.cores))


def calibration_of(task: Task) -> Calibration:
    """Calibrates the task's target, to the digits that an archive keeps."""
    with Measurer(task.workload.program, task.target) as measurer, machine_lock():
        roofline = measurer.roofline(math.inf)
    if not (roofline and roofline.calibration):
        raise TuningError(
            "the machine is too busy to be calibrated; stop other work, and run this again"
        )
    return Calibration.from_json(roofline.calibration.to_json())


def _search(task: Task, conditions: Conditions, measurer: Measurer, wanted: int) -> list[Trial]:
    """Searches one task until it has `wanted` trials, its space is spent or it has taken too long."""
    enough = time.monotonic() + _SLOW_S_PER_TRIAL * wanted
    measurer.load(task.workload.program)
    measurer.start()
    space = space_for(task.workload.program, task.target)
    search = schedule_search(
        space, Prior(shipped_prior(task.target.kind).layers, conditions), wanted
    )
    search.suggest(exemplars(task.workload.program, space, conditions))
    trials: list[Trial] = []
    size = ceil_div(wanted, ceil_div(wanted, _BATCH))
    for number in range(ceil_div(wanted, size)):
        batch = search.ask(min(size // 2, measurer.head_start), 0)
        measurer.begin(batch)
        effort = (_EFFORT if number else _FIRST_EFFORT) / math.sqrt(space.effort)
        batch += search.ask(size - len(batch), int(effort))
        for trial in measurer.measure(batch, time.monotonic() + _BATCH_TIMEOUT_S):
            if trial.status is not Status.DUPLICATE and not is_disturbed(trial.latency_s):
                search.tell(trial.schedule, trial.latency_s)
                trials.append(trial)
        if not batch or time.monotonic() > enough:
            break
    space.forget()
    return trials
