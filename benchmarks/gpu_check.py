"""Everything that needs a GPU, in under eight minutes: tests, compute-sanitizer, then speed.

python -m benchmarks.gpu_check --output build/gpu-check
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks.gpu_libraries import CONTESTS, contest
from db.connection import Database
from db.results import Results
from search_space.gpu.host import host_gpu, import_cupy
from search_space.task import Task
from tuner.tuning import require_tuning_hardware

_TESTS_S, _SANITIZER_S, _SMALL_TUNE_S = 110, 30, 4
_SANITIZED: list[dict[str, Any]] = [  # sizes with edges on every axis
    {"op": "matmul", "m": 200, "n": 136, "k": 168},
    {"op": "matmul", "m": 200, "n": 136, "k": 168, "dtype": "float16"},
    {"op": "attention", "heads": 2, "m": 72, "n": 192, "d": 40, "causal": True},
]


def _verdict(command: list[str], timeout_s: float, **environment: str) -> str:
    try:
        done = subprocess.run(command, env=os.environ | environment, timeout=timeout_s, check=False)
    except subprocess.TimeoutExpired:
        return f"FAILED: not done in {timeout_s} s"
    return f"FAILED with status {done.returncode}" if done.returncode else "passed"


def run_tests() -> str:
    command = [sys.executable, "-m", "pytest", "tests/gpu/test_device.py", "-m", "not emulated"]
    return _verdict(command, _TESTS_S, TILEWRIGHT_TEST_GPU="1")


def sanitize(db: str) -> Iterator[str]:
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if tool is None:
        yield "compute-sanitizer | FAILED: it is not installed"
        return
    for work in _SANITIZED:
        tw.tune(work, _SMALL_TUNE_S, target="cuda", db=db)
    for check in ("memcheck", "racecheck"):
        command = [tool, "--tool", check, "--error-exitcode", "1", sys.executable]
        command += ["-m", "benchmarks.gpu_check", "--call-winners", db]
        yield f"compute-sanitizer {check} | {_verdict(command, _SANITIZER_S)}"


def call_winners(db: str) -> None:
    cupy = import_cupy()
    cupy.cuda.set_allocator(None)  # with a pool, a stray access could land in a neighbour unseen
    for work in _SANITIZED:
        kernel = tw.lookup(work, target="cuda", db=db)
        kernel(*(cupy.zeros(t.shape, t.array_dtype) for t in kernel.workload.inputs))
    cupy.cuda.Device().synchronize()


def save_trials(db: str, path: Path) -> None:
    with Database(db) as database, path.open("w") as file:
        for work in _SANITIZED + [entry.work for entry in CONTESTS]:
            for trial in Results(database).trials(Task.parse(work, "cuda")):
                record: dict[str, Any] = {
                    "workload": work,
                    "target": host_gpu().to_json(),
                    "status": trial.status,
                }
                record |= {"latency_s": trial.latency_s, "detail": trial.detail}
                print(json.dumps(record | {"schedule": trial.schedule.to_json()}), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check"), help="a folder")
    parser.add_argument("--seconds", type=float, default=30, help="of tuning for each workload")
    parser.add_argument("--call-winners", metavar="DB", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call_winners:
        call_winners(options.call_winners)
        return 0
    require_tuning_hardware(host_gpu())
    options.output.mkdir(parents=True, exist_ok=True)
    rows = [f"tests on the GPU | {run_tests()}"]
    with tempfile.TemporaryDirectory() as folder:
        db = str(Path(folder) / "empty.db")
        try:
            rows += sanitize(db)
            for entry in CONTESTS:
                try:
                    rows.append(f"{entry.name} | {contest(entry, options.seconds, db)}")
                except (tw.TilewrightError, AssertionError) as error:
                    rows.append(f"{entry.name} | FAILED: {error}")
                print(rows[-1], flush=True)
        finally:
            save_trials(db, options.output / "trials.jsonl")
    table = "\n".join([f"| {host_gpu()} | |", "|---|---|", *(f"| {row} |" for row in rows)])
    (options.output / "table.md").write_text(table + "\n")
    print(f"\nThe trials are in {options.output / 'trials.jsonl'}.\n\n{table}")
    return int("FAILED" in table)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tw.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
