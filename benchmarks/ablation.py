"""What the pretrained model is worth: the best kernel after 0, 8 and 16 trials, over several seeds.

python -m benchmarks.ablation

It is compared with the estimate alone, and with trees that learn from the run's own trials alone. It
also competes as it would be on unknown hardware: trained again without this processor's trials, and
without the winners among them.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.cases import select_cases
from benchmarks.schedules import relative_speeds
from benchmarks.tables import print_header, print_row
from cost_model.conditions import Conditions
from cost_model.model import CostModel
from cost_model.prior import ANALYTICAL, Prior, shipped_prior
from measure.lock import machine_lock
from measure.measurer import Measurer
from search_space.space import ScheduleSpace
from tensor_ir.schedule import Schedule
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tuner.backends.cpu.exemplars import exemplars
from tuner.search import Search
from tuner.spaces import features_of, space_for
from tuner.training.archive import read_archive
from tuner.training.collecting import calibration_of
from tuner.training.examples import examples_of
from tuner.training.pretraining import ARCHIVE
from tuner.training.refreshing import extended

_WORKLOADS = ("gemm_prime", "conv_deep", "conv_3x3", "depthwise", "softmax", "blur_edge")
_TRIALS = (0, 8, 16)
_BATCH = 4
_LOOKUP_EFFORT, _EFFORT = 80, 40  # candidates considered for the first pick, and for each batch
_RACE_S = 0.1  # for each winner

_Measure = Callable[[Sequence[Schedule]], list[float | None]]


class Strategy(NamedTuple):
    """A strategy is a model to search under, and the winners that the search starts from."""

    prior: Prior
    learns_from: float  # so many trials on
    left_out: str | None = None  # the design whose winners it lacks; with None, it has none at all


def strategies() -> dict[str, Strategy]:
    """Gives the strategies by name. Training without this processor takes a few minutes."""
    machine, archived = host_target(), read_archive(ARCHIVE)
    others = [one for one in archived if one.task.target.design != machine.design]
    stranger = shipped_prior(machine.kind)
    if len(others) < len(archived):
        stranger = extended(ANALYTICAL, "pretrained", examples_of(others), machine.cores)
    return {
        "estimate alone": Strategy(ANALYTICAL, math.inf),
        "from scratch": Strategy(ANALYTICAL, _BATCH),
        "pretrained": Strategy(shipped_prior(machine.kind), CostModel.least_results, ""),
        "without this processor": Strategy(stranger, CostModel.least_results, machine.design),
    }


def winners(
    space: ScheduleSpace, conditions: Conditions, strategy: Strategy, measure: _Measure, seed: int
) -> Iterator[Schedule]:
    """Yields the best schedule after each count of `_TRIALS`. With none, that is the model's choice."""
    model = CostModel(seed, strategy.prior)
    model.least_results = int(min(strategy.learns_from, max(_TRIALS) + 1))
    search = Search(space, lambda own: features_of(space.plan(own), conditions), seed, model)
    if strategy.left_out is not None:
        search.suggest(exemplars(space, conditions, strategy.left_out))
    batch = search.ask(1, math.ceil(_LOOKUP_EFFORT / space.effort))
    yield batch[0]
    for done in range(_BATCH, max(_TRIALS) + 1, _BATCH):
        batch += search.ask(_BATCH - len(batch), math.ceil(_EFFORT / math.sqrt(space.effort)))
        for schedule, latency_s in zip(batch, measure(batch), strict=True):
            search.tell(schedule, latency_s)
        batch = []
        if done in _TRIALS:
            yield search.fastest(1)[0]


def compare(task: Task, compared: Sequence[Strategy], seeds: int) -> list[float]:
    """Gives, for each strategy and each count of trials, its winners' mean speed over the fastest of all."""
    space, conditions = (
        space_for(task.workload.program, task.target),
        Conditions(calibration_of(task)),
    )
    codes: dict[Schedule, str] = {}
    by_code: dict[str, float | None] = {}
    with Measurer(task.workload.program, task.target) as measurer:

        def measure(schedules: Sequence[Schedule]) -> list[float | None]:
            """Gives the latencies. A candidate that an earlier run has tried is not timed again."""
            with machine_lock():
                for trial in measurer.measure([s for s in schedules if s not in codes], math.inf):
                    by_code[trial.code_key] = by_code.get(trial.code_key) or trial.latency_s
                    codes[trial.schedule] = trial.code_key
            return [by_code[codes[schedule]] for schedule in schedules]

        runs = ((strategy, seed) for seed in range(seeds) for strategy in compared)
        found = [
            best for own, seed in runs for best in winners(space, conditions, own, measure, seed)
        ]
    speeds, cells = relative_speeds(task.workload, task.target, found, _RACE_S), len(found) // seeds
    return [statistics.geometric_mean(speeds[cell::cells]) / max(speeds) for cell in range(cells)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=_WORKLOADS)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    cases, compared = select_cases(options.cases), strategies()

    def show(name: str, speeds: Sequence[float]) -> None:
        cells = (speeds[start:][: len(_TRIALS)] for start in range(0, len(speeds), len(_TRIALS)))
        print_row(name, *(", ".join(f"{speed:.2f}" for speed in cell) for cell in cells))

    print(f"Each cell is after {', '.join(map(str, _TRIALS))} trials.\n")
    print_header("workload", *compared)
    rows = []
    for case in cases:
        task = Task.parse(case.workload, threads=2)
        rows.append(compare(task, list(compared.values()), options.seeds))
        show(case.name, rows[-1])
    show(
        "geometric mean", [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
    )


if __name__ == "__main__":
    main()
