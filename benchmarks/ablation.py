"""What each part of the cost model is worth: the best kernel after equal trials, over several seeds.

python -m benchmarks.ablation
"""

import argparse
import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence

from benchmarks.cases import select_cases
from benchmarks.schedules import relative_speeds
from cost_model.model import CostModel
from cost_model.prior import ANALYTICAL, shipped_prior
from measure.lock import machine_lock
from measure.measurer import Measurer
from search_space.space import ScheduleSpace
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tuner.search import Search
from tuner.spaces import features_of, space_for

_WORKLOADS = ("gemm_prime", "conv_deep", "depthwise", "softmax")
_BATCH, _FIRST_EFFORT, _EFFORT = 8, 300, 80

_Measure = Callable[[Sequence[Schedule]], list[float | None]]


class _Unlearning(CostModel):
    least_results = 10**9


def at_random(space: ScheduleSpace, measure: _Measure, trials: int, seed: int) -> Schedule:
    """From the same space, whose rules already favour good tiles."""
    rng, drawn = random.Random(seed), dict[Schedule, None]()
    while len(drawn) < trials:
        drawn |= dict.fromkeys(filter(None, [space.sample(rng)]))
    latencies = zip(drawn, measure(list(drawn)), strict=True)
    return min(latencies, key=lambda pair: pair[1] or math.inf)[0]


def searched(
    space: ScheduleSpace, measure: _Measure, trials: int, seed: int, model: CostModel
) -> Schedule:
    search = Search(space, lambda schedule: features_of(space.plan(schedule)), seed, model)
    for done in range(0, trials, _BATCH):
        effort = int((_EFFORT if done else _FIRST_EFFORT) / math.sqrt(space.effort))
        batch = search.ask(min(_BATCH, trials - done), effort)
        for schedule, latency_s in zip(batch, measure(batch), strict=True):
            search.tell(schedule, latency_s)
    return search.fastest(1)[0]


STRATEGIES: dict[str, Callable[[ScheduleSpace, _Measure, int, int], Schedule]] = {
    "random": at_random,
    "analytical only": lambda s, m, n, seed: searched(s, m, n, seed, _Unlearning(seed)),
    "XGBoost from scratch": lambda s, m, n, seed: searched(
        s, m, n, seed, CostModel(seed, ANALYTICAL)
    ),
    "pretrained": lambda s, m, n, seed: searched(
        s, m, n, seed, CostModel(seed, shipped_prior("cpu"))
    ),
}


def compare(task: Task, trials: int, seeds: int) -> list[float]:
    """For each strategy, the geometric mean of its winners' speeds over the fastest of all."""
    space = space_for(task.workload.program, task.target)
    codes: dict[Schedule, str] = {}
    with Measurer(task.workload.program, task.target) as measurer:
        by_code: dict[str, float | None] = {}

        def measure(schedules: Sequence[Schedule]) -> list[float | None]:
            """A candidate that an earlier run has tried is not timed again."""
            with machine_lock():
                for trial in measurer.measure([s for s in schedules if s not in codes], math.inf):
                    by_code[trial.code_key] = by_code.get(trial.code_key) or trial.latency_s
                    codes[trial.schedule] = trial.code_key
            return [by_code[codes[schedule]] for schedule in schedules]

        runs = itertools.product(range(seeds), STRATEGIES.values())
        winners = [strategy(space, measure, trials, seed) for seed, strategy in runs]
    speeds = relative_speeds(task.workload, task.target, winners, 0.25)
    count = len(STRATEGIES)
    return [statistics.geometric_mean(speeds[n::count]) / max(speeds) for n in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=_WORKLOADS)
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print("| workload | " + " | ".join(STRATEGIES) + " |\n" + "|---" * (len(STRATEGIES) + 1) + "|")
    rows = []
    for case in select_cases(options.cases):
        rows.append(compare(Task.parse(case.workload, threads=2), options.trials, options.seeds))
        print(f"| {case.name} | " + " | ".join(f"{s:.2f}" for s in rows[-1]) + " |", flush=True)
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    print("| geometric mean | " + " | ".join(f"{mean:.2f}" for mean in means) + " |")


if __name__ == "__main__":
    main()
