"""Real programs under `study run`."""

import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import tilewright as tw
from tests.processes import have_ended, run, start, wait_for
from tuner.budget import Budget
from tuner.programs.running import run_study
from tuner.programs.study_file import read_study_file

# It leaves a daemon in a session of its own, which holds the output open, and then it hangs.
LEAVER = """
import os, sys, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        open("pid.part", "w").write(f"{os.getpid()} {sys.argv[1]}")
        os.rename("pid.part", "pid")
    else:
        os._exit(0)
time.sleep(600)
"""


def shell_study(script, values, **more):
    run = ["sh", "-c", script, "-", "{X}", "{folder}"]
    return {"parameters": {"X": values}, "run": run, "metric": "took (.*)", **more}


def results_of(fields, folder, budget=Budget(trials=20)):  # noqa: B008 (it is frozen)
    study = read_study_file(json.dumps(fields).encode(), folder / "study.json")
    with tw.Study(study.parameters) as search:
        done = run_study(study, search, budget, time.monotonic(), lambda _: None)
    return {config["X"]: latency_s or detail for config, latency_s, detail in done.results}


def test_each_kind_of_failure_is_a_result_with_its_cause(tmp_path):
    script = """case "$1" in
        good) echo took 9; head -c 3000000 /dev/zero; echo; echo right; echo took 2;;
        crash) kill -SEGV $$;;
        exit) echo "no luck" >&2; exit 3;;
        wrong) echo took 1;;
        silent) echo right;;
        zero) echo right; echo took 0;;
        *) echo right; echo took 5;;
    esac"""
    values = ["good", "crash", "exit", "wrong", "silent", "zero", "unbuilt", "$(touch x); y"]
    build = ["test", "{X}", "!=", "unbuilt"]
    study = shell_study(script, values, check="^right$", unit="ms", build=build)
    assert results_of(study, tmp_path) == {
        "good": 2e-3,
        "crash": "run: killed (Segmentation fault)",
        "exit": "run: exit status 3\nno luck",
        "wrong": "check: the output lacks '^right$'\ntook 1",
        "silent": "metric: the output lacks 'took (.*)'\nright",
        "zero": "metric: '0' is no number above 0\nright\ntook 0",
        "unbuilt": "build: exit status 1",
        "$(touch x); y": 5e-3,
    }
    assert list(tmp_path.iterdir()) == []


def test_the_median_of_the_repeats_counts_and_a_command_checks_each(tmp_path):
    script = 'echo >> "$2/runs"; n=$(wc -l < "$2/runs"); echo took $((n * n * FACTOR))'
    check = ["grep", "-vq", "took 32", "{output}"]
    study = shell_study(script, [1, 2], repeats=5, env={"FACTOR": "{X}"}, check=check)
    assert results_of(study, tmp_path) == {1: 9, 2: "check: exit status 1"}


@pytest.mark.slow
def test_a_hang_ends_at_its_limit_even_if_the_file_states_none(tmp_path):
    """The first configuration that is tried hangs, whichever that is."""
    script = "[ -e first ] || echo $1 > first; [ $1 != $(cat first) ] || sleep 600; echo took 1"
    found = results_of(shell_study(script, [1, 2]), tmp_path, Budget(15))
    assert [str(result)[:19] for result in found.values()] == ["1.0", "run: over its limit"]
    stated = shell_study("sleep 600", [1], run_seconds=0.1)
    assert results_of(stated, tmp_path) == {1: "run: over its limit of 100 ms"}


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_process_and_no_folder_is_left_behind(tmp_path, ending, status):
    study = {"parameters": {"X": [1]}, "run": [sys.executable, "-c", LEAVER, "{folder}", "{X}"]}
    (file := tmp_path / "study.json").write_text(json.dumps(study))
    with start("study", "run", file, "--trials", 1) as process:
        wait_for((tmp_path / "pid").exists)
        daemon, folder = (tmp_path / "pid").read_text().split(" ", 1)
        family = [psutil.Process(int(daemon)), *psutil.Process(process.pid).children(True)]
        process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    wait_for(lambda: have_ended(family))
    assert not Path(folder).parent.exists()


@pytest.mark.slow
def test_the_example_is_tuned_with_gcc_and_a_second_run_goes_on():
    example = Path(__file__).parents[3] / "examples/study/study.yaml"
    first, second = (
        json.loads(run("study", "run", example, "--trials", 3, "--json").stdout) for _ in range(2)
    )
    results = first["results"] + second["results"]
    assert len({json.dumps(result["config"]) for result in results}) == 6
    assert (second["earlier_trials"], second["failures"]) == (3, 0)
    assert second["best"]["latency_s"] == min(result["latency_s"] for result in results)
