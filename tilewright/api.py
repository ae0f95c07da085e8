"""The functions of the Python API."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from db.connection import Database
from db.results import Results
from tensor_ir.errors import InputError, ScheduleError, TuningError, shown
from tensor_ir.fields import whole_number
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright.storage import Location, database_location, existing_results, find_target
from tilewright.study import Study
from tilewright_runtime.forks import postponing_forks
from tuner.answer import Answer
from tuner.backends import kernel_for
from tuner.budget import MAX_TRIALS, Budget, check_seed
from tuner.exporting import lookup_for
from tuner.kernels import Kernel
from tuner.outcome import Progress
from tuner.parameters.best import BestConfig
from tuner.tuning import require_tunable, tune_task


def tune(
    workload: Workload | Mapping[str, Any],
    seconds: float | None = None,
    *,
    trials: int | None = None,
    target: BaseTarget | Mapping[str, Any] | str = "cpu",
    threads: int | None = None,
    seed: int | None = 0,
    db: Location | None = None,
    progress: Callable[[Progress], object] | bool | None = None,
) -> Kernel:
    """Searches for the fastest kernel, stores every trial and the winner, and returns it.

    `seconds` is the wall time of the whole call (10 if neither it nor `trials` is given), apart from
    waiting for other jobs on this machine. A second call continues from the stored trials.
    `progress` is True for a display on stderr, or a function that is called after every trial. On
    Ctrl-C, SIGTERM or SIGHUP the best so far is stored, and then the signal has its usual effect.
    """
    started = time.monotonic()
    task = Task(Workload.parse(workload), find_target(target, threads, db))
    budget, seed = Budget.parse(seconds, trials), check_seed(seed)
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InputError(f"progress must be True, False or a function, not {shown(progress)}")
    require_tunable(task)
    with Database(database_location(db)) as database, ExitStack() as stack:
        if progress is True:
            from tilewright.progress import progress_display  # Rich loads only when it is wanted

            progress = stack.enter_context(progress_display(task))
        results = Results(database)
        outcome = tune_task(
            task, budget, results, seed=seed, progress=progress or None, started=started
        )
    if outcome.ending == "interrupted":
        raise KeyboardInterrupt(
            "the trials and the best so far are stored; tilewright.lookup gives it"
        )
    return kernel_for(outcome.answer)


@postponing_forks()
def lookup(
    workload: Workload | Mapping[str, Any],
    *,
    target: BaseTarget | Mapping[str, Any] | str = "cpu",
    threads: int | None = None,
    db: Location | None = None,
    format: str | None = None,
) -> Kernel:
    """Gives a kernel without measuring: the stored one, else an adapted or a predicted one.

    `kernel.match` says which. With a `format`, it is the best that this export format can express.
    """
    task = Task(Workload.parse(workload), find_target(target, threads, db))
    with existing_results(db) as results:
        return kernel_for(lookup_for(format, task, results))


@postponing_forks()
def compile(
    workload: Workload | Mapping[str, Any],
    schedule: Schedule | Mapping[str, Any] | str,
    *,
    target: BaseTarget | Mapping[str, Any] | str = "cpu",
    threads: int | None = None,
) -> Kernel:
    """Gives the kernel for a schedule of your own, which is an object, a dict or JSON text.

    An illegal one raises ScheduleError. Nothing is measured, checked or stored.
    """
    task = Task.parse(workload, target, threads)
    if isinstance(schedule, str):
        try:
            schedule = json.loads(schedule)
        except (ValueError, RecursionError) as error:
            raise ScheduleError(f"the schedule is not valid JSON: {error}") from None
    record = Schedule.from_json(schedule.to_json() if isinstance(schedule, Schedule) else schedule)
    task.plan(record)
    return kernel_for(Answer(task, record, "given"))


def tune_parameters(
    configs: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]],
    measure: Callable[[dict[str, Any]], float | None],
    trials: int = 100,
    seed: int | None = 0,
    *,
    constraints: Sequence[str] = (),
    key: str | None = None,
    device: str | None = None,
    db: Location | None = None,
) -> BestConfig:
    """Finds the fastest configuration of someone else's kernel in at most `trials` new measurements.

    `measure` gives seconds, or None for a failure. The other arguments are those of `Study`.
    """
    count = whole_number("trials", trials, 1, MAX_TRIALS, InputError)
    if not callable(measure):
        raise InputError(f"measure must be a function, not {shown(measure)}")
    with Study(configs, constraints=constraints, seed=seed, key=key, device=device, db=db) as study:
        for _ in range(count):
            if not (asked := study.ask()):
                break
            study.tell(asked[0], measure(dict(asked[0])))
        if study.best is None:
            raise TuningError(f"all {study.trials} configurations that were tried failed")
        return study.best
