"""Measures the corpus. Every trial is stored at once, so a stopped run goes on where it was."""

import math
import time
from collections.abc import Iterable, Iterator

from cost_model.prior import shipped_prior
from db.results import Results
from measure.lock import machine_lock
from measure.measurer import Measurer
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tensor_ir.trial import Status
from tensor_ir.workload import Workload
from tuner.exemplars import exemplars
from tuner.spaces import schedule_search, space_for

_BATCH = 24  # candidates
# The search's effort for the first batch and for later ones. It is less than in tuning, since here
# poor candidates teach as much as good ones.
_FIRST_EFFORT, _EFFORT = 160, 70
_BATCH_TIMEOUT_S = 120


def collect(
    results: Results, workloads: Iterable[tuple[Workload, int]], trials: int
) -> Iterator[tuple[Task, int]]:
    """Measures each workload until it has `trials` on this machine, and yields its task and count.

    Each workload comes with the most threads that it may use.
    """
    machine = host_target()
    for workload, threads in workloads:
        task = Task(workload, machine.with_threads(min(threads, machine.cores)))
        yield task, _collect_one(task, results, trials)


def _collect_one(task: Task, results: Results, wanted: int) -> int:
    """Searches one task until it has `wanted` trials or its space is spent, and gives its count."""
    results.register(task)
    earlier = results.trials(task)
    count = sum(trial.status is not Status.DUPLICATE for trial in earlier)
    if count >= wanted:
        return count
    space = space_for(task.workload.program, task.target)
    starts = exemplars(task.workload.program, task.target, space)
    search = schedule_search(space, shipped_prior(task.target.kind), len(earlier), starts)
    for trial in earlier:
        search.skip(trial.schedule)
    with Measurer(task.workload.program, task.target) as measurer:
        measurer.remember(earlier)
        effort = _FIRST_EFFORT
        while count < wanted:
            with machine_lock():
                measurer.start()
                size = min(_BATCH, wanted - count)
                batch = search.ask(min(size // 2, measurer.head_start), 0)
                measurer.begin(batch)
                batch += search.ask(size - len(batch), int(effort / math.sqrt(space.effort)))
                if not batch:
                    break
                for trial in measurer.measure(batch, time.monotonic() + _BATCH_TIMEOUT_S):
                    results.add_trials(task, [trial])
                    if trial.status is not Status.DUPLICATE:
                        search.tell(trial.schedule, trial.latency_s)
                        count += 1
            effort = _EFFORT
    return count
