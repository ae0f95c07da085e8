"""Measures what the tuner and a call cost, beside the kernel itself.

python -m benchmarks.overheads
"""

import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import tilewright as tw
from benchmarks.arena import Arena
from benchmarks.cases import select_cases
from db.connection import Database
from db.results import Results
from measure.measurer import Measurer
from measure.timing import race
from tensor_ir.task import Task
from tensor_ir.trial import Status
from tuner.budget import Budget
from tuner.tuning import tune_task

_COMMAND = [sys.executable, "-P", "-m", "tilewright"]
_ABOUT_1_MS = ("conv_stem", "conv_3x3", "conv_deep", "conv_1x1")
_SECONDS = 20


def help_time(db: str) -> Iterator[str]:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([*_COMMAND, "--help"], capture_output=True, check=True)
        return time.perf_counter() - start

    yield f"`tilewright --help` | {statistics.median(once() for _ in range(9)):.2f} s"


def call_overhead(db: str) -> Iterator[str]:
    """A 1x1x1 product takes nanoseconds, so all of its time is the call's."""
    kernel = tw.lookup({"op": "matmul", "m": 1, "n": 1, "k": 1}, threads=1, db=db)
    a, b, c = (np.ones((1, 1), np.float32) for _ in range(3))
    bound = kernel.bind(B=b)
    calls = {
        "kernel(a, b, out=c)": lambda: kernel(a, b, out=c),
        "kernel(a, b)": lambda: kernel(a, b),
        "bound(A=a, out=c)": lambda: bound(A=a, out=c),
    }
    for name, rounds in zip(calls, race(list(calls.values()), 2), strict=True):
        yield f"a one-thread call, `{name}` | {statistics.median(rounds) * 1e6:.2f} us"


def trial_rate(db: str) -> Iterator[str]:
    for case in select_cases(_ABOUT_1_MS):
        with Database(db) as database:
            task = Task.parse(case.workload, threads=2)
            outcome = tune_task(task, Budget(_SECONDS), Results(database))
        rate = outcome.statuses[Status.OK] / outcome.elapsed_s
        yield f"checked trials a second, {case.name}, over a whole {outcome.elapsed_s:.1f} s run | {rate:.1f}"


def fresh_process(db: str) -> Iterator[str]:
    """The winner in a new process, in turns with the measuring child."""
    (case,) = select_cases(_ABOUT_1_MS[1:2])
    kernel = tw.lookup(case.workload, threads=2, db=db)
    ratios = []
    with (
        Arena(["tilewright"], 2) as arena,
        Measurer(case.workload.program, kernel.target) as measurer,
    ):
        arena.prepare(case, db)
        for _ in range(25):
            in_child = measurer.race([kernel.schedule], 0.1, math.inf)[kernel.schedule]
            time.sleep(0.02)
            ratios.append(arena.turn("tilewright") / statistics.median(in_child))
    ratio = statistics.median(ratios)
    yield f"latency in a fresh process over that in the measuring child, {case.name} | {ratio:.2f}"


def tune_and_watch(workload: list[str], db: str) -> tuple[float, int]:
    """The wall time of `tilewright tune`, and the peak resident memory of all its processes."""
    command = [*_COMMAND, "tune", *workload, "--seconds", str(_SECONDS), "--db", db, "--quiet"]
    start, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak_bytes


def peak_memory(db: str) -> Iterator[str]:
    wall_s, peak_bytes = tune_and_watch(["matmul", "m=1024", "n=1024", "k=1024"], db)
    yield f"wall time of `tilewright tune --seconds {_SECONDS}`, 1024^3 product | {wall_s:.1f} s"
    yield f"peak resident memory of all its processes | {peak_bytes / 1e6:.0f} MB"


def main() -> None:
    print("| what | measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for measurement in (help_time, call_overhead, trial_rate, fresh_process, peak_memory):
            for row in measurement(str(Path(folder) / "empty.db")):
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
