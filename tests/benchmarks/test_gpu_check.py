"""`benchmarks.gpu_check` against the stand-in for CuPy: whatever a step does, the others still count."""

import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks import gpu_check, gpu_contests, gpu_correctness, gpu_libraries, gpu_tuning
from benchmarks.steps import Run, Step
from codegen.cuda.compiler import build_gpu
from measure.cases import draw_cases
from measure.gpu.measurer import GpuMeasurer
from tensor_ir.workload import Workload
from tests.building import matmul
from tests.gpu.fixtures import TextBuildService, nvrtc, stand_in, with_text  # noqa: F401
from tuner.budget import Budget
from tuner.training.archive import read_archive

ROOT = Path(__file__).parents[2]
DOUBLING = {"program": "Y[i] = 2 * X[i]", "inputs": {"X": [64]}}
CONTEST = gpu_contests.Contest("doubling", DOUBLING, "PyTorch", None)
AMPLE_S = 600
own_id = partial(eval, "str(__import__('os').getpid())", {})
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
    importlib.import_module("scipy.stats")  # it would take the blocked "torch" for the real one
    sys.modules.update(dict.fromkeys([*NOT_FOR_TUNING, "torch"]))  # importing these now fails
    GpuMeasurer.build_service = "tests.gpu.fixtures:TextBuildService"
    gpu_correctness.GpuBuildService, gpu_contests.CONTESTS = TextBuildService, [CONTEST]
    with mock.patch(
        "tuner.backends.cuda.kernel.build_gpu", lambda plan: with_text(build_gpu(plan), plan)
    ):
        return action()


def tune_two_trials(work, db):
    with mock.patch("tuner.budget.Budget", lambda _: Budget(trials=2)):
        return gpu_tuning.tune(work, AMPLE_S, db)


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
    save_trials = partial(gpu_tuning.save_trials, folder / "trials.db", folder / "trials.xz")
    steps = [
        Step("fault", partial(on_stand_in, checking, GPU_FAULT=str(marker)), AMPLE_S),
        Step("hang", partial(on_stand_in, checking, GPU_HANG="1"), 8),
        Step("right", partial(on_stand_in, checking), AMPLE_S),
        Step("calls", partial(on_stand_in, gpu_correctness.check_cupy_calls), AMPLE_S),
        Step("tune", partial(on_stand_in, partial(tune_two_trials, DOUBLING, db)), AMPLE_S),
        Step(
            "again", partial(on_stand_in, partial(tune_two_trials, matmul(8, 40, 8), db)), AMPLE_S
        ),
        Step(
            "compare", partial(on_stand_in, partial(gpu_libraries.compare, "doubling", db)), AMPLE_S
        ),
    ]
    last = Step("trials", partial(on_stand_in, save_trials), AMPLE_S)
    assert gpu_check.check(steps, last, folder, 10 * AMPLE_S) == 1
    assert statuses(folder) == {
        "fault": "FAILED", "hang": "HUNG", "right": "passed", "calls": "passed", "tune": "passed",
        "again": "passed", "compare": "skipped", "trials": "passed",
    }  # fmt: skip
    table = (folder / "table.md").read_text()
    assert "illegal memory access" in table and "PyTorch is not installed" in table
    archived = read_archive(folder / "trials.xz")
    assert [[trial.status for trial in trials] for _, trials, _ in archived] == [["ok", "ok"]] * 2


def test_each_result_is_on_the_disk_before_the_next_step_even_after_a_crash(tmp_path):
    run = Run(tmp_path, deadline=float("inf"))
    run.take(Step("crash", partial(signal.raise_signal, signal.SIGKILL), AMPLE_S))
    run.take(Step("reader", (tmp_path / "table.md").read_text, AMPLE_S))
    assert statuses(tmp_path) == {"crash": "CRASHED", "reader": "passed"}
    run.stop()
    assert "| crash | CRASHED |" in run.results[1].detail and "SIGKILL" in run.results[0].detail


def test_steps_share_a_process_until_one_fails_and_wait_for_its_background_step(tmp_path):
    run = Run(tmp_path, deadline=float("inf"))
    run.take(Step("background", os.getcwd, AMPLE_S, "other", is_background=True))
    for name, action in [("a", own_id), ("b", own_id), ("fails", partial(int, "")), ("c", own_id)]:
        run.take(Step(name, action, AMPLE_S))
    run.take(Step("after", os.getcwd, AMPLE_S, "other"))
    run.stop()
    details = {result.name: result.detail for result in run.results}
    assert list(details) == ["a", "b", "fails", "c", "background", "after"]
    assert details["a"] == details["b"] != details["c"]


def test_several_texts_pick_steps_and_only_the_checks_overlap_with_compiling(tmp_path):
    def chosen(tuning_s, only, skip=()):
        steps = gpu_check.chosen_steps(gpu_check.all_steps(tmp_path, tuning_s), only, skip)
        return {step.name: step.action for step in steps}

    rows = chosen(5, ["softmax", "layer_norm"], ["tune layer"])
    assert list(rows) == [
        "start PyTorch", "tune softmax", "softmax beside torch.compile", "layer_norm beside torch.compile",
    ]  # fmt: skip
    assert rows["start PyTorch"].args == ([],)
    predicted = chosen(None, [""])
    assert predicted["start PyTorch"].args == (["softmax", "layer_norm"],)
    assert not any(name.startswith("tune") for name in predicted)
    assert list(chosen(5, ["tune int8"])) == ["tune int8 4096^3"]


@pytest.mark.slow
@pytest.mark.parametrize("contest", gpu_contests.CONTESTS, ids=lambda contest: contest.name)
def test_a_contests_peer_computes_its_workload(contest):
    torch = pytest.importorskip("torch")
    sizes = {size: 24 for size in ("m", "n", "k", "c", "heads") if size in contest.work}
    program = Workload.parse(contest.work | sizes).program
    case = draw_cases(program)[-1]
    found = contest.peer(torch, *map(torch.tensor, case.inputs.values())).numpy()
    (expected,) = case.expectations
    assert (found.shape, found.dtype) == (program.outputs[0].shape, program.outputs[0].dtype)
    np.testing.assert_allclose(
        found.ravel()[expected.flat_places()], expected.low.ravel(), atol=0.05
    )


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
