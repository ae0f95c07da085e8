import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tensor_ir.task import Task
from tests.building import matmul
from tests.processes import have_ended, run, start, wait_for


def tuning(m, *options):
    return Task.parse(matmul(m, 96, 80)), ["tune", "matmul", f"m={m}", "n=96", "k=80", *options]


@pytest.mark.slow
def test_ctrl_c_keeps_the_trials_and_reports_the_best_so_far(results):
    task, words = tuning(70, "--seconds", 600)
    with start(*words) as process:
        wait_for(lambda: len(results.trials(task)) >= 3)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in stderr
    assert "interrupted, so this is the best so far" in stdout
    assert results.best(task) and have_ended(children)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "number"), [("tune", signal.SIGTERM), ("batch", signal.SIGHUP)])
def test_a_signal_that_comes_twice_stores_the_best_so_far(results, tmp_path, kind, number):
    """Its terminal has gone too, so whatever it writes to standard error fails."""
    task, words = tuning(74, "--seconds", 600)
    if kind == "batch":
        (table := tmp_path / "layers.csv").write_text("op,m,n,k\nmatmul,74,96,80\n")
        words = ["batch", table, "--seconds", 600]
    previous = signal.signal(number, signal.SIG_DFL)  # the tests may be running under nohup
    try:
        process = start(*words)
    finally:
        signal.signal(number, previous)
    with process:
        process.stderr.close()
        wait_for(lambda: results.trials(task))
        children = psutil.Process(process.pid).children()
        process.send_signal(number)
        process.send_signal(number)
        assert "matmul" in process.stdout.read()
    assert process.returncode == 128 + number
    assert results.best(task) and have_ended(children)


def test_sigterm_still_ends_a_program_that_was_tuning_after_its_best_is_stored(results):
    code = """if True:
        import os, signal
        from db.connection import Database
        from db.results import Results
        from cost_model.xgboost_import import claim_process
        from tensor_ir.task import Task
        from tests.pretending import PretendMeasurer
        from tuner.budget import Budget
        from tuner.tuning import tune_task
        claim_process()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        def on_timing_batch():
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)
        task = Task.parse(dict(op="matmul", m=2, n=3, k=2))
        results = Results(Database(os.environ["TILEWRIGHT_DB"]))
        tune_task(task, Budget(trials=99), results, measurer=PretendMeasurer(on_timing_batch))
    """
    root = Path(__file__).parents[2]
    ended = subprocess.run([sys.executable, "-c", code], cwd=root, timeout=120)
    assert ended.returncode == -signal.SIGTERM and results.best(Task.parse(matmul(2, 3, 2)))


@pytest.mark.slow
def test_four_processes_share_a_file_and_one_is_killed(results):
    victim_task, victim_words = tuning(71, "--seconds", 600)
    others = [tuning(m, "--trials", 6) for m in (72, 73, 73)]
    with start(*victim_words) as victim:
        running = [start(*words) for _, words in others]
        kept = wait_for(lambda: results.trials(victim_task))
        children = psutil.Process(victim.pid).children()
        victim.kill()
    for process in running:
        assert "locked" not in process.communicate(timeout=120)[1] and process.returncode == 0
    assert all(len(results.trials(task)) >= 6 and results.best(task) for task, _ in others)
    assert children and wait_for(lambda: have_ended(children))

    before = results.trials(victim_task)
    assert run(*tuning(71, "--trials", 4)[1]).returncode == 0
    after = results.trials(victim_task)
    assert (
        after[: len(kept)] == kept and len({trial.schedule for trial in after}) == len(before) + 4
    )
