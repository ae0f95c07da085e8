"""Tunes workloads from an empty database, and times each beside the libraries that can compute it.

pip install --no-deps openvino
python -m benchmarks.libraries contractions --seconds 20 --threads 2
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks.arena import Arena, speedup
from benchmarks.cases import Case, select_cases
from benchmarks.schedules import keep
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tuner.units import format_seconds

PEERS = ("numpy", "torch", "onnxruntime", "openvino", "halide")


def run_case(case: Case, arena: Arena, options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        db, reports, started = str(Path(folder) / "empty.db"), list[tw.Progress](), time.monotonic()
        kernel = tw.tune(
            case.workload,
            options.seconds,
            threads=options.threads,
            seed=options.seed,
            db=db,
            progress=reports.append,
        )
        tuning_s = time.monotonic() - started
        if options.keep:
            keep(Task(case.workload, kernel.target), options.seconds, options.keep, kernel.schedule)
        rounds = arena.contest(case, db, options.rounds)
    speedups = {
        name: speedup(rounds["tilewright"], rounds[name])
        for name in options.peers
        if name in rounds
    }
    return {
        "name": case.name,
        "tuning_s": tuning_s,
        "trials": reports[-1].trials,
        "latency_s": {name: statistics.median(latencies) for name, latencies in rounds.items()},
        "speedup": min(speedups.values()),
        "loop_nest": kernel.loop_nest,
        "schedule": kernel.schedule.to_json(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="workloads or groups of the suite, or JSON files")
    parser.add_argument("--seconds", type=float, default=20, help="of tuning for each workload")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--output", type=Path, help="a JSON file for all figures and schedules")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the winners, which other benchmarks take"
    )
    options = parser.parse_args()
    cases, contenders = select_cases(options.cases), ["tilewright", *options.peers]

    print(f"{resolve_target('cpu', options.threads)}; {options.seconds:g} s of tuning each\n")
    columns = ["workload", "tuning", "trials", *contenders, "against the fastest"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    results = []
    with Arena(contenders, options.threads) as arena:
        for case in cases:
            results.append(result := run_case(case, arena, options))
            latencies = result["latency_s"]
            cells = [case.name, f"{result['tuning_s']:.1f} s", str(result["trials"])]
            cells += [
                format_seconds(latencies[name]) if name in latencies else "-" for name in contenders
            ]
            print("| " + " | ".join(cells) + f" | {result['speedup']:.2f} |", flush=True)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1))
    speedups = [result["speedup"] for result in results]
    print(f"\ngeometric mean {statistics.geometric_mean(speedups):.2f}, lowest {min(speedups):.2f}")


if __name__ == "__main__":
    try:
        main()
    except tw.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
