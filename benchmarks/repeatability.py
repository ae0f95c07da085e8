"""How far apart the kernels of two independent tunes are, timed in alternating rounds in one process.

python -m benchmarks.repeatability
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.cases import select_cases
from benchmarks.schedules import kept_tune, relative_speeds
from tensor_ir.task import Task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("build/repeatability"))
    options, gaps = parser.parse_args(), []
    print("| workload | the slower takes longer by |\n|---|---|")
    for case in select_cases(options.cases):
        task = Task.parse(case.workload, threads=options.threads)
        winners = [kept_tune(task, options.seconds, options.keep / str(n), n) for n in range(2)]
        _, ratio = relative_speeds(task.workload, task.target, winners, 0.6)
        gaps.append(max(ratio, 1 / ratio) - 1)
        print(f"| {case.name} | {gaps[-1]:.1%} |", flush=True)
    print(f"| median | {statistics.median(gaps):.1%} |\n| largest | {max(gaps):.1%} |")


if __name__ == "__main__":
    main()
