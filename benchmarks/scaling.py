"""Checks that large and long programs stay within their limits.

python -m benchmarks.scaling
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.overheads import tune_and_watch
from db.connection import Database
from db.results import Results
from tensor_ir.task import Task
from tuner.budget import Budget
from tuner.lookup import lookup
from tuner.tuning import tune_task
from tuner.units import format_seconds


def pipeline(stages: int, height: int = 1080, width: int = 1920) -> dict[str, Any]:
    """Blurs along each axis, point-wise steps and skip connections, in turn."""
    lines, inputs = [], {"S0": [height, width]}
    for n in range(1, stages + 1):
        height, width = height - 2 * (n % 3 == 2), width - 2 * (n % 3 == 1)
        last, skipped = f"S{n - 1}", f"S{max(n - 3, 0)}"
        bodies = (
            f"maximum({last}[y,x], 0.5 * {skipped}[y+1,x+1]) + 0.1",
            f"({last}[y,x] + 2 * {last}[y,x+1] + {last}[y,x+2]) / 4",
            f"({last}[y,x] + 2 * {last}[y+1,x] + {last}[y+2,x]) / 4",
        )
        lines.append(f"S{n}[y:{height},x:{width}] = {bodies[n % 3]}")
    return {"name": "pipeline", "program": lines, "inputs": inputs}


def long_pipeline(db: str) -> Iterator[str]:
    with Database(db) as database:
        task = Task.parse(pipeline(30), threads=2)
        outcome = tune_task(task, Budget(20), Results(database), compare_numpy=True)
    plan, comparison = outcome.answer.plan, outcome.comparison
    trials = f"{outcome.statuses.total()} trials in {outcome.elapsed_s:.1f} s"
    yield f"30-stage pipeline on 1080x1920: tuning | {trials}"
    yield f"its launches and scratch | {len(plan.run)}, {plan.scratch_bytes / 1e6:.1f} MB"
    if comparison:
        ours, theirs = map(format_seconds, (comparison.kernel_s, comparison.numpy_s))
        yield f"its latency, and NumPy's | {ours}, {theirs}"


def long_attention(db: str) -> Iterator[str]:
    sizes = {"heads": 8, "m": 8192, "d": 64}
    words = ["attention", *(f"{name}={size}" for name, size in sizes.items())]
    wall_s, peak_bytes = tune_and_watch(words, db)
    with Database(db) as database:
        answer = lookup(Task.parse({"op": "attention", **sizes}), Results(database))
    yield f"attention, 8 heads of 8,192 tokens: scratch | {answer.plan.scratch_bytes / 1e6:.1f} MB"
    yield f"its latency | {format_seconds(answer.latency_s or 0)}"
    yield f"tuning and checking it: wall time, peak memory | {wall_s:.1f} s, {peak_bytes / 1e6:.0f} MB"


def long_sum(db: str) -> Iterator[str]:
    kernel = tw.tune({"program": "total = sum[i](X[i])", "inputs": {"X": [2**24]}}, 5, db=db)
    x = np.random.default_rng(0).random(2**24, np.float32)
    error = abs(kernel(x) / x.sum(dtype=np.float64) - 1)
    yield f"relative error of a tuned float32 sum of 2^24 terms | {error:.1e}"


def main() -> None:
    print("| what | measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for measurement in (long_pipeline, long_attention, long_sum):
            for row in measurement(str(Path(folder) / "empty.db")):
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
