"""Checks Tilewright on a real GPU in under eight minutes, the most informative steps first.

python -m benchmarks.gpu_check --output build/gpu-check
"""

import argparse
import os
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import gpu_correctness as correctness
from benchmarks.gpu_libraries import CONTESTS, Contest, compare, save_trials, tune
from benchmarks.steps import Run, Step
from tensor_ir.errors import TargetError
from tensor_ir.targets.host_gpu import host_gpu

DATABASE, TRIALS = "trials.db", "trials.jsonl"
_DEADLINE_S = 460  # which leaves room to start and to end within eight minutes
_OVERRUN_S = 10  # past the deadline, for a process that the driver will not let die
_SCHEDULES = 3  # checked for each small workload

# Time limits of the steps. They are several times what each should take, and matter only if it hangs.
_CHECK_S, _COMPARISON_S, _SANITIZER_S, _SAVING_S = 30, 30, 40, 15
_TUNING_MARGIN_S = 30  # for starting, for the reference of a large workload, and for the finals
_CLEANING_S = 5  # for ending the sanitizer's processes


def all_steps(folder: Path, tuning_s: float) -> list[Step]:
    """Lists the steps: whether kernels are right, then the main speeds, then all the rest."""
    db = str(folder / DATABASE)
    checks = [
        Step(name, partial(correctness.check_schedules, works, _SCHEDULES), _CHECK_S)
        for name, works in correctness.CHECKED.items()
    ]
    memcheck, racecheck = (
        Step(
            f"compute-sanitizer {tool}",
            partial(correctness.sanitize, tool, _SANITIZER_S - _CLEANING_S),
            _SANITIZER_S,
        )
        for tool in ("memcheck", "racecheck")
    )
    first, second, third, *others = (_contest_steps(entry, tuning_s, db) for entry in CONTESTS)
    return [
        Step("device", correctness.describe_device, _CHECK_S),
        *checks,
        Step("calls with CuPy", correctness.check_cupy_calls, _CHECK_S),
        *first,
        *second,
        *third,
        Step("calls with PyTorch", correctness.check_torch_calls, _CHECK_S),
        memcheck,
        racecheck,
        *(step for steps in others for step in steps),
    ]


def _contest_steps(entry: Contest, tuning_s: float, db: str) -> list[Step]:
    seconds = tuning_s * entry.budget_share
    return [
        Step(
            f"tune {entry.name}", partial(tune, entry.work, seconds, db), seconds + _TUNING_MARGIN_S
        ),
        Step(
            f"{entry.name} beside {entry.library}", partial(compare, entry.name, db), _COMPARISON_S
        ),
    ]


def check(steps: Sequence[Step], last: Step, folder: Path, allowed_s: float) -> int:
    """Takes the steps, and then `last`, for which it keeps time. It prints a table and gives a status."""
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(folder, deadline=time.monotonic() + allowed_s)

    def give_up() -> None:
        print(f"\n{run.table}\nA step's process could not be ended.", flush=True)
        os._exit(1)

    watchdog = threading.Timer(allowed_s + _OVERRUN_S, give_up)
    watchdog.start()
    try:
        for step in steps:
            run.take(step, reserved_s=last.limit_s)
        run.take(last)
    finally:
        watchdog.cancel()
        print(f"\nThe results and the log are in {folder}.\n\n{run.table}", end="")
    return int(any(result.is_failure for result in run.results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check"), help="a folder")
    parser.add_argument("--seconds", type=float, default=25, help="of tuning for each workload")
    parser.add_argument(
        "--deadline", type=float, default=_DEADLINE_S, help="seconds for everything"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="steps whose names contain this")
    options = parser.parse_args()
    folder = options.output.resolve()
    steps = [step for step in all_steps(folder, options.seconds) if options.only in step.name]
    if not steps:
        parser.error(f"no step's name contains {options.only!r}")
    try:
        host_gpu()
    except TargetError as error:
        parser.exit(2, f"error: {error}\n")
    saving = Step("trials", partial(save_trials, folder / DATABASE, folder / TRIALS), _SAVING_S)
    return check(steps, saving, folder, options.deadline)


if __name__ == "__main__":
    sys.exit(main())
