"""What the cost model itself costs: lookups, scoring and training.

python -m benchmarks.model_costs
"""

import itertools
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import tilewright as tw
from benchmarks.cases import select_cases
from cost_model.model import CostModel
from cost_model.prior import shipped_prior
from db.connection import Database
from db.results import Best, Results
from tensor_ir.task import Task
from tuner.collector import collector_paused
from tuner.spaces import features_of, space_for
from tuner.training.archive import read_archive
from tuner.training.pretraining import ARCHIVE
from tuner.training.refreshing import load_examples

_TRAINING_TRIALS = 100_000


def _timed_lookups(workloads: list[tw.Workload], match: str, db: str) -> str:
    """Each workload is new to the process, but the first has loaded the libraries and the model."""
    times = []
    for workload in workloads:
        start = time.perf_counter()
        if tw.lookup(workload, threads=2, db=db).match == match:
            times.append(time.perf_counter() - start)
    figures = statistics.median(times[1:]) * 1e3, max(times[1:]) * 1e3
    return "a `{}` lookup, median and slowest of {} | {:.0f} ms, {:.0f} ms".format(
        match, len(times) - 1, *figures
    )


def lookups(db: str) -> Iterator[str]:
    first = tw.Workload.parse({"op": "matmul", "m": 9, "n": 9, "k": 9})
    yield _timed_lookups([first, *(case.workload for case in select_cases([]))], "predicted", db)
    archived = read_archive(ARCHIVE)
    with Database(db) as database:
        for task, trials, _ in archived:
            best = min(trials, key=lambda trial: trial.latency_s or 1e9)
            Results(database).register(task)
            Results(database).publish(task, Best(best.schedule, best.latency_s or 0), None)
    yield _timed_lookups([first, *(case.workload for case in select_cases([]))], "nearest", db)


def scoring(db: str) -> Iterator[str]:
    """With the cycle collector paused, as in a search."""
    model, rates = CostModel(prior=shipped_prior("cpu")), []
    for case in select_cases([]):
        task, rng = Task.parse(case.workload, threads=2), random.Random(0)
        space = space_for(task.workload.program, task.target)
        schedules = list(dict.fromkeys(filter(None, (space.sample(rng) for _ in range(200)))))
        with collector_paused():
            start = time.perf_counter()
            plans = [task.plan(schedule) for schedule in schedules]
            planned = time.perf_counter()
            model.predict_s([features_of(plan) for plan in plans])
            end = time.perf_counter()
        rates.append((len(plans) / (end - planned), len(plans) / (end - start)))
    for what, column in zip(
        ("from their plans", "with planning"), zip(*rates, strict=True), strict=True
    ):
        figures = statistics.median(column), min(column)
        yield "candidates scored a second {}, median and lowest | {:.0f}, {:.0f}".format(
            what, *figures
        )


def training(db: str) -> Iterator[str]:
    """On the archive's trials, stored again under other processors' names until there are enough."""
    db, archived, stored = f"{db}.training", read_archive(ARCHIVE), 0
    with Database(db) as database:
        results = Results(database)
        for copy, (task, trials, _) in itertools.product(range(99), archived):
            if stored < _TRAINING_TRIALS:
                task = Task.parse(task.workload, task.target.to_json() | {"name": f"copy {copy}"})
                results.register(task)
                results.add_trials(task, trials)
                stored += len(trials)
        start = time.perf_counter()
        load_examples(results.learning, "cpu")  # a tuning run stores features with each trial
        elapsed_s = time.perf_counter() - start
        yield f"working out {stored:,} trials' features again, after an upgrade | {elapsed_s:.0f} s"
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "tilewright", "model", "train", "--db", db],
        check=True,
        capture_output=True,
    )
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    yield f"`tilewright model train` on them | {time.perf_counter() - start:.0f} s, {peak_bytes / 1e6:.0f} MB"


def main() -> None:
    measurements = {"lookups": lookups, "scoring": scoring, "training": training}
    print("| what | measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or measurements:
            for row in measurements[name](str(Path(folder) / "empty.db")):
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
