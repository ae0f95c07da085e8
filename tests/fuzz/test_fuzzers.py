import importlib
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tensor_ir.errors import TilewrightError
from tests.building import require_module

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "count"),
    [("programs", 150), ("constraints", 300), ("tables", 200), ("schedules", 300), ("loops", 80)],
)
def test_changed_inputs_are_read_or_refused(name, count):
    parser, rng = importlib.import_module(f"fuzz.{name}"), random.Random(0)
    accepted = parser.seeds()
    for seed in accepted:
        parser.check(seed)
    refusals = 0
    for _ in range(count):
        data = parser.mutate(rng.choice(accepted), rng)[:600]
        try:
            parser.check(data)
            accepted.append(data)
        except TilewrightError:
            refusals += 1
    assert 0.05 * count < refusals < 0.95 * count


def run_fuzzer(folder, *options):
    require_module("atheris")
    command = [sys.executable, "-m", "fuzz", "tables", "--seed=1", f"--folder={folder}", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_the_runner_reports_its_work_and_keeps_a_corpus(tmp_path):
    done = run_fuzzer(tmp_path, "--seconds=2")
    assert done.returncode == 0, done.stderr
    assert re.search(r"tables: [\d,]+ executions .* s of CPU time; .* 0 faults", done.stdout)
    seeds = importlib.import_module("fuzz.tables").seeds()
    assert len(list((tmp_path / "tables/corpus").iterdir())) > len(seeds)


@pytest.mark.slow
def test_an_input_that_runs_out_of_time_is_kept_as_a_fault(tmp_path):
    done = run_fuzzer(tmp_path, "--seconds=1", "--input-seconds=0.0001")
    assert done.returncode == 1 and "FAULT: time-out" in done.stdout
    assert list((tmp_path / "tables/faults").iterdir())
