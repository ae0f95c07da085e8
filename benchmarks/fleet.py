"""Trials a second against the number of workers. Measuring is SIMULATED by a timed wait.

python -m benchmarks.fleet

The scheduler, the transport, the search and the store are real. The workers share one process.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from db.connection import Database
from db.results import Results
from measure.child import Child
from measure.fleet.joining import Cluster
from measure.fleet.site import Fleet
from measure.fleet.station import Brief, Station
from measure.fleet.worker import dask_worker
from measure.measurer import Measurer
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tuner.budget import Budget
from tuner.tuning import tune_task

_TASK = Task.parse({"op": "matmul", "m": 1000, "n": 1000, "k": 1000}, "cpu:avx2")


class _WaitingStation(Station):
    trial_s = 0.0

    def measure(self, brief: Brief, schedules: Sequence[Schedule]) -> list[Trial]:
        time.sleep(self.trial_s * len(schedules))
        # Each order finds something faster, so that the search does not stop on a plateau.
        latency_s = 0.98 * (brief.leaders[0].latency_s or 0) if brief.leaders else 1e-3
        return [
            Trial(s, Status.OK, latency_s * (1 + n), s.key[:16]) for n, s in enumerate(schedules)
        ]

    def race(
        self, brief: Brief, schedules: Sequence[Schedule], seconds: float
    ) -> dict[Schedule, list[float]]:
        time.sleep(seconds)
        return {schedule: [1e-3] for schedule in schedules}

    def roofline(self, brief: Brief) -> None:
        return None


class WorkersService:
    def work(self, cluster: Cluster, count: int, trial_s: float) -> None:
        async def serve() -> None:
            stations = (_WaitingStation(_TASK.target, Measurer) for _ in range(count))
            workers = [
                await dask_worker(cluster, station, f"simulated/{n}")
                for n, station in enumerate(stations)
            ]
            await workers[0].finished()

        _WaitingStation.trial_s = trial_s
        asyncio.run(serve())


def rate(cluster: Cluster, count: int, trial_s: float, seconds: float) -> float:
    """Over a whole run, with its start and its finals."""
    workers = Child("benchmarks.fleet:WorkersService", {})
    try:
        with (
            Fleet(cluster) as fleet,
            tempfile.TemporaryDirectory() as folder,
            Database(f"{folder}/a.db") as database,
        ):
            while fleet.workers():
                time.sleep(0.1)
            workers.send("work", cluster, count, trial_s)
            while len(fleet.workers()) < count:
                time.sleep(0.1)
            measurer = fleet.measurer(_TASK, _TASK.target)
            outcome = tune_task(_TASK, Budget(seconds), Results(database), measurer=measurer)
    finally:
        workers.stop()
    return outcome.statuses.total() / outcome.elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--trial-seconds", type=float, default=0.15, help="of each simulated trial")
    parser.add_argument("--seconds", type=float, default=20, help="of each run")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    command = [sys.executable, "-m", "tilewright", "cluster", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as scheduler:
        try:
            assert scheduler.stderr
            cluster = Cluster.parse(scheduler.stderr.readline().split()[-1], None)
            rounds = [
                [
                    rate(cluster, count, options.trial_seconds, options.seconds)
                    for count in options.workers
                ]
                for _ in range(options.rounds)
            ]
        finally:
            scheduler.terminate()
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print("| simulated workers | trials a second | ratio |\n|---|---|---|")
    for count, own in zip(options.workers, rates, strict=True):
        print(f"| {count} | {own:.1f} | {own / rates[0]:.1f} |")


if __name__ == "__main__":
    main()
