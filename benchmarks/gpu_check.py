"""Checks Tilewright on a real GPU in under eight minutes, the most informative steps first.

python -m benchmarks.gpu_check --output build/gpu-check
python -m benchmarks.gpu_check --only attention softmax --seconds 15
python -m benchmarks.gpu_check --predicted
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
from benchmarks.gpu_contests import CONTESTS, Contest
from benchmarks.gpu_libraries import compare, prepare_torch
from benchmarks.gpu_tuning import save_trials, tune
from benchmarks.steps import Run, Step
from tensor_ir.errors import TargetError
from tensor_ir.targets.host_gpu import host_gpu

DATABASE, TRIALS = "trials.db", "trials.jsonl.xz"
_DEADLINE_S = 460  # which leaves room to start and to end within eight minutes
_OVERRUN_S = 10  # past the deadline, for a process that the driver will not let die
_SCHEDULES = 3  # checked for each small workload

# Time limits of the steps. They are several times what each should take, and matter only if it hangs.
_CHECK_S, _COMPARISON_S, _SANITIZER_S, _SAVING_S = 30, 30, 40, 20
_COMPILING_S = 60  # more, for a step in which `torch.compile` may compile
_TUNING_MARGIN_S = 20  # for starting, for the reference of a large workload, and for the finals
_CLEANING_S = 5  # for ending the sanitizer's processes

_TUNING, _PYTORCH = "tuning", "PyTorch"  # the processes, beside the one for all other steps
_TORCH_CALLS = "calls with PyTorch"


def all_steps(folder: Path, tuning_s: float | None) -> list[Step]:
    """Lists the steps: whether kernels are right, then their speeds, then the sanitizer's.

    With no time for tuning, the predicted schedules are compared.
    """
    checks = [
        Step(name, partial(correctness.check_schedules, works, _SCHEDULES), _CHECK_S)
        for name, works in correctness.CHECKED.items()
    ]
    sanitizing = [
        Step(
            f"compute-sanitizer {tool}",
            partial(correctness.sanitize, tool, _SANITIZER_S - _CLEANING_S),
            _SANITIZER_S,
        )
        for tool in ("memcheck", "racecheck")
    ]
    db = str(folder / DATABASE)
    return [
        Step("device", correctness.describe_device, _CHECK_S),
        *checks,
        Step("calls with CuPy", correctness.check_cupy_calls, _CHECK_S),
        Step(_TORCH_CALLS, correctness.check_torch_calls, _CHECK_S, _PYTORCH),
        *(step for contest in CONTESTS for step in _contest_steps(contest, tuning_s, db)),
        *sanitizing,
    ]


def _contest_steps(contest: Contest, tuning_s: float | None, db: str) -> list[Step]:
    comparison = Step(
        _comparison_name(contest),
        partial(compare, contest.name, db if tuning_s else None),
        _COMPARISON_S + _COMPILING_S * contest.is_compiled,
        _PYTORCH,
    )
    if not tuning_s:
        return [comparison]
    seconds = tuning_s * contest.budget_share
    tuning = partial(tune, contest.work, seconds, db)
    return [Step(f"tune {contest.name}", tuning, seconds + _TUNING_MARGIN_S, _TUNING), comparison]


def _comparison_name(contest: Contest) -> str:
    return f"{contest.name} beside {contest.library}"


def chosen_steps(steps: Sequence[Step], only: Sequence[str], skip: Sequence[str]) -> list[Step]:
    """Picks steps by their names, and lets PyTorch get ready in the background if one needs it.

    `torch.compile` times kernels on the GPU, so it compiles ahead only beside the checks, which time
    nothing. The last of those waits for it.
    """
    chosen = [
        step
        for step in steps
        if any(text in step.name for text in only) and not any(text in step.name for text in skip)
    ]
    if all(step.process != _PYTORCH for step in chosen):
        return chosen
    names = {step.name for step in chosen}
    wanted = (c.name for c in CONTESTS if c.is_compiled and _comparison_name(c) in names)
    preparing = partial(prepare_torch, list(wanted) if _TORCH_CALLS in names else [])
    limit_s = _COMPARISON_S + _COMPILING_S
    return [Step("start PyTorch", preparing, limit_s, _PYTORCH, is_background=True), *chosen]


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
        run.stop()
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
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="steps whose names contain one"
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="TEXT", help="leave such steps out"
    )
    parser.add_argument(
        "--predicted", action="store_true", help="compare the predicted schedules, and tune nothing"
    )
    options = parser.parse_args()
    folder = options.output.resolve()
    steps = all_steps(folder, None if options.predicted else options.seconds)
    if not (steps := chosen_steps(steps, options.only, options.skip)):
        parser.error("--only and --skip leave no step")
    try:
        host_gpu()
    except TargetError as error:
        parser.exit(2, f"error: {error}\n")
    saving = Step(
        "trials", partial(save_trials, folder / DATABASE, folder / TRIALS), _SAVING_S, _TUNING
    )
    return check(steps, saving, folder, options.deadline)


if __name__ == "__main__":
    sys.exit(main())
