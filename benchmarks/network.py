"""Tunes a table of layers under one budget, and times each beside ONNX Runtime.

python -m benchmarks.network LAYERS.csv --seconds 120

Each row has a `name`, an `op`, a `count`, and whole numbers for the op's parameters.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.arena import Arena, speedup
from benchmarks.cases import Case
from tensor_ir.workload import Workload
from tuner.units import format_seconds

_CONTENDERS, _ROUNDS = ("tilewright", "onnxruntime"), 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seconds", default="120")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with options.table.open(newline="") as file:
        rows = [
            {k: int(v) if v.isdigit() else v for k, v in r.items()} for r in csv.DictReader(file)
        ]
    with tempfile.TemporaryDirectory() as folder, Arena(_CONTENDERS, options.threads) as arena:
        command = [
            sys.executable,
            "-m",
            "tilewright",
            "batch",
            str(options.table),
            "--json",
            "--quiet",
        ]
        command += ["--seconds", options.seconds, "--threads", str(options.threads)]
        batch = json.loads(subprocess.check_output([*command, "--db", db := f"{folder}/empty.db"]))
        print(f"{batch['trials']} trials in {batch['spent_s']:.1f} s: {batch['breakdown_s']}\n")
        print("| layer | count | ours | ratio |\n|---|---|---|---|")
        ours_s = theirs_s = 0.0
        for row in rows:
            count, workload = int(row.pop("count")), Workload.parse(row)
            rounds = arena.contest(
                Case(workload.name, workload, {"form": row["op"]} | row), db, _ROUNDS
            )
            own_s, ratio = statistics.median(rounds["tilewright"]), speedup(*rounds.values())
            ours_s, theirs_s = ours_s + count * own_s, theirs_s + count * own_s * ratio
            print(
                f"| {workload.name} | {count} | {format_seconds(own_s)} | {ratio:.2f} |", flush=True
            )
    print(f"| weighted total | | {format_seconds(ours_s)} | {theirs_s / ours_s:.2f} |")


if __name__ == "__main__":
    main()
