"""Replays the search of `tune_parameters` on complete tuning spaces that were measured on real GPUs.

python -m benchmarks.replay FOLDER
python -m benchmarks.replay FOLDER --choose --seeds 20 --first-seed 1000

Each `.csv.gz` in the folder has one configuration a row, and `time_ms`, empty where it failed. The
search sees only the times that it asks for. A figure is the best time found over the optimum.

`--choose` tries several settings of the exploration. It gives each space the one that did best on the
other spaces, which shows what to expect on a space that had no say in the settings.
"""

import argparse
import csv
import functools
import gzip
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeAlias

from tuner.parameters.space import ParameterSpace
from tuner.parameters.study import Exploration, ParameterSearch

Runs: TypeAlias = list[list[float]]  # for each seed, the ratio after each count of trials

_TRIALS = (50, 100)
_CLOSE = 1.05
_LEAST_SEEDS = 3
_EXPLORATIONS = [Exploration(*values) for values in itertools.product((1.0, 2.0, 3.0), (15, 100))]


@functools.cache
def _read(path: Path) -> tuple[ParameterSpace, dict[tuple[int, ...], float]]:
    """Gives a file's space, and the time of each configuration over that of the best."""
    with gzip.open(path, "rt", newline="") as file:
        rows = list(csv.DictReader(file))
    times = [float(row.pop("time_ms") or math.inf) for row in rows]
    configs = [{name: int(value) for name, value in row.items()} for row in rows]
    best = min(times)
    ratios = {tuple(c.values()): time / best for c, time in zip(configs, times, strict=True)}
    return ParameterSpace(configs), ratios


def replay(path: Path, exploration: Exploration, seed: int) -> list[float]:
    """Runs one search, and gives the best found over the optimum after each count of trials."""
    space, ratios = _read(path)
    search, seen = ParameterSearch(space, seed, exploration=exploration), [math.inf]
    while len(seen) <= max(_TRIALS) and min(seen) > 1 and (asked := search.ask(1)):
        seen.append(ratios[tuple(asked[0].values())])
        search.tell(asked[0], seen[-1] if math.isfinite(seen[-1]) else None)
    return [min(seen[: count + 1]) for count in _TRIALS]


def _row(path: Path, runs: Runs) -> str:
    """Describes a space's runs by their quartiles, and by the share that ended close to the optimum."""
    quartiles = (statistics.quantiles(column) for column in zip(*runs, strict=True))
    cells = [", ".join(f"{ratio:.3f}" for ratio in three) for three in quartiles]
    close = statistics.mean(run[-1] <= _CLOSE for run in runs)
    return f"| {path.name.removesuffix('.csv.gz')} | {' | '.join(cells)} | {close:.0%} |"


def _chosen(paths: Sequence[Path], runs_of: Callable[[Path, Exploration], Runs]) -> Exploration:
    """Gives the exploration with the least geometric mean on these spaces."""
    return min(
        _EXPLORATIONS,
        key=lambda exploration: statistics.geometric_mean(
            ratio for path in paths for run in runs_of(path, exploration) for ratio in run
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--choose", action="store_true")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.csv.gz"))
    if len(paths) < 1 + options.choose:
        parser.error(f"{options.folder} has {len(paths)} .csv.gz files, which is too few")
    if options.seeds < _LEAST_SEEDS:
        parser.error(f"quartiles need at least {_LEAST_SEEDS} seeds")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ProcessPoolExecutor() as pool:

        @functools.cache
        def runs_of(path: Path, exploration: Exploration) -> Runs:
            return list(pool.map(functools.partial(replay, path, exploration), seeds))

        counts = " | ".join(f"quartiles after {count} trials" for count in _TRIALS)
        print(f"| space | {counts} | within {_CLOSE - 1:.0%} |\n|---|---|---|---|")
        for path in paths:
            if options.choose:
                exploration = _chosen([other for other in paths if other != path], runs_of)
                print(_row(path, runs_of(path, exploration)), exploration, flush=True)
            else:
                print(_row(path, runs_of(path, Exploration())), flush=True)
        if options.choose:
            print(f"\nOn all spaces, the best is {_chosen(paths, runs_of)}.")


if __name__ == "__main__":
    main()
