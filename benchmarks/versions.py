"""Compares this checkout's kernels with those of another commit, in alternating rounds.

git worktree add ../released 4272327
python -m benchmarks.versions ../released --seconds 10

Each version tunes each workload from an empty database. The other version's winner is also compiled
here, which shows the code generator's part without the luck of the search.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from benchmarks.arena import speedup
from benchmarks.cases import Case, select_cases
from tensor_ir.targets.kinds import resolve_target
from tuner.units import format_seconds

_HERE = Path(__file__).resolve().parent


class Version(AbstractContextManager["Version"]):
    """A process that runs `version_worker.py` with the packages of one checkout."""

    def __init__(self, checkout: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(_HERE / "version_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        )
        if Path(self.ask("checkout")) != checkout.resolve():
            raise SystemExit(f"error: {checkout} is not a checkout of Tilewright")

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def ask(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def compare(
    case: Case, ours: Version, theirs: Version, options: argparse.Namespace
) -> list[list[float]]:
    """The latencies in each round of their winner, of ours, and of their winner as compiled here."""
    workload = case.workload.to_json()
    own, other = (v.ask("tune", workload, options.seconds, options.threads) for v in (ours, theirs))
    entries = [(theirs, other), (ours, own), (ours, other)]
    numbers = [v.ask("load", workload, schedule, options.threads) for v, schedule in entries]
    rounds: list[list[float]] = [[] for _ in entries]
    for first in range(options.rounds):
        for turn in range(first, first + len(entries)):
            at = turn % len(entries)
            rounds[at].append(entries[at][0].ask("time", numbers[at]))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="a folder with the other commit's files")
    parser.add_argument("cases", nargs="*", help="workloads or groups of the suite, or JSON files")
    parser.add_argument("--seconds", type=float, default=10, help="of tuning for each workload")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()

    print(f"{resolve_target('cpu', options.threads)}; {options.seconds:g} s of tuning each\n")
    print(
        "| workload | theirs | our speed over theirs | with their schedule |\n" + "|---" * 4 + "|"
    )
    speedups = []
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(Version(c)) for c in (_HERE.parent, options.checkout))
        for case in select_cases(options.cases):
            baseline, *others = compare(case, ours, theirs, options)
            speedups.append([speedup(rounds, baseline) for rounds in others])
            cells = [case.name, format_seconds(statistics.median(baseline))]
            cells += [f"{ratio:.2f}" for ratio in speedups[-1]]
            print(f"| {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.3f}" for column in zip(*speedups, strict=True))
    print(f"| geometric mean | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
