"""`benchmarks.gpu_check` against the stand-in for CuPy: whatever a step does, the others still count."""

import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import tilewright as tw
from benchmarks import gpu_check, gpu_correctness, gpu_libraries
from benchmarks.steps import Run, Step
from codegen.cuda.compiler import build_gpu
from measure.gpu.measurer import GpuMeasurer
from tests.gpu.fixtures import TextBuildService, nvrtc, stand_in, with_text  # noqa: F401

ROOT = Path(__file__).parents[2]
DOUBLING = {"program": "Y[i] = 2 * X[i]", "inputs": {"X": [64]}}
CONTEST = gpu_libraries.Contest("doubling", DOUBLING, "PyTorch", None)
AMPLE_S = 600
# Tilewright installs these, or its tests do, but tuning uses none of them.
NOT_FOR_TUNING = [
    "fastapi",
    "httpx",
    "onnx",
    "prometheus_client",
    "pydantic",
    "rich",
    "typer",
    "uvicorn",
    "yaml",
]


def on_stand_in(action, **environment):
    """Runs in a step's process. It does there what the `stand_in` fixture does in a test's."""
    os.environ.update(environment)
    sys.modules.update(dict.fromkeys([*NOT_FOR_TUNING, "torch"]))  # importing these now fails
    GpuMeasurer.build_service = "tests.gpu.fixtures:TextBuildService"
    gpu_correctness.GpuBuildService, gpu_libraries.CONTESTS = TextBuildService, [CONTEST]
    with mock.patch(
        "tuner.backends.cuda.kernel.build_gpu", lambda plan: with_text(build_gpu(plan), plan)
    ):
        return action()


def tune_two_trials(db):
    real = tw.tune
    with mock.patch.object(tw, "tune", lambda work, _, **more: real(work, trials=2, **more)):
        return gpu_libraries.tune(DOUBLING, AMPLE_S, db)


def statuses(folder):
    results = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return {result["name"]: result["status"] for result in results}


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
def test_the_check_goes_on_after_a_fault_and_a_hang_and_keeps_its_trials(tmp_path):
    (marker := tmp_path / "fault").touch()
    folder = tmp_path / "out"
    db, checking = (
        str(folder / "trials.db"),
        partial(gpu_correctness.check_schedules, [DOUBLING], 1),
    )
    save_trials = partial(gpu_libraries.save_trials, folder / "trials.db", folder / "trials.jsonl")
    steps = [
        Step("fault", partial(on_stand_in, checking, GPU_FAULT=str(marker)), AMPLE_S),
        Step("hang", partial(on_stand_in, checking, GPU_HANG="1"), 8),
        Step("right", partial(on_stand_in, checking), AMPLE_S),
        Step("calls", partial(on_stand_in, gpu_correctness.check_cupy_calls), AMPLE_S),
        Step("tune", partial(on_stand_in, partial(tune_two_trials, db)), AMPLE_S),
        Step(
            "compare", partial(on_stand_in, partial(gpu_libraries.compare, "doubling", db)), AMPLE_S
        ),
    ]
    last = Step("trials", partial(on_stand_in, save_trials), AMPLE_S)
    assert gpu_check.check(steps, last, folder, 10 * AMPLE_S) == 1
    assert statuses(folder) == {
        "fault": "FAILED", "hang": "HUNG", "right": "passed", "calls": "passed", "tune": "passed",
        "compare": "skipped", "trials": "passed",
    }  # fmt: skip
    table = (folder / "table.md").read_text()
    assert "illegal memory access" in table and "PyTorch is not installed" in table
    trials = map(json.loads, (folder / "trials.jsonl").read_text().splitlines())
    assert [trial["status"] for trial in trials] == ["ok", "ok"]


def test_each_result_is_on_the_disk_before_the_next_step_even_after_a_crash(tmp_path):
    run = Run(tmp_path, deadline=float("inf"))
    run.take(Step("crash", partial(signal.raise_signal, signal.SIGKILL), AMPLE_S))
    run.take(Step("reader", (tmp_path / "table.md").read_text, AMPLE_S))
    assert statuses(tmp_path) == {"crash": "CRASHED", "reader": "passed"}
    assert "| crash | CRASHED |" in run.results[1].detail and "SIGKILL" in run.results[0].detail


def test_no_step_runs_past_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.steps.time", mock.Mock(monotonic=lambda: 0))
    run = Run(tmp_path, deadline=0.75)
    run.take(Step("cut short", signal.pause, 1))
    run.take(Step("not begun", signal.pause, 1), reserved_s=0.5)
    assert [(result.status, result.detail) for result in run.results] == [
        ("HUNG", "no answer in 0.8 s"),
        ("skipped", "too little time is left"),
    ]


def test_the_real_steps_can_be_sent_to_a_child_and_begin_with_correctness(tmp_path):
    names = [step.name for step in pickle.loads(pickle.dumps(gpu_check.all_steps(tmp_path, 25)))]
    assert len(set(names)) == len(names)
    assert names.index("float16 tensor cores") < names.index("tune float16 4096^3")
    assert gpu_check._DEADLINE_S + gpu_check._OVERRUN_S < 8 * 60


def test_the_check_imports_nothing_beyond_what_tuning_needs():
    """It even starts without the database and the cost model, which only its later steps need."""
    absent = [
        *NOT_FOR_TUNING,
        "pytest",
        "tests",
        "torch",
        "sqlalchemy",
        "xgboost",
        "platformdirs",
        "cupy",
    ]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "runpy.run_module('benchmarks.gpu_check', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "CuPy is not installed" in done.stderr, done.stderr
