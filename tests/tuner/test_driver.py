import numpy as np
import psutil
import pytest
import sqlalchemy as sa

import tilewright as tw
from db import tables
from db.results import Best
from tensor_ir.task import Task
from tests.building import matmul, random_inputs
from tuner import finals
from tuner.budget import Budget
from tuner.tuning import tune_task

WORK = matmul(37, 41, 29)
TASK = Task.parse(WORK)


@pytest.mark.slow
def test_tune_then_lookup_then_continue(results):
    reports = []
    tuned = tw.tune(WORK, trials=10, progress=reports.append)
    a, b = random_inputs(WORK)
    np.testing.assert_allclose(tuned(a, b), a @ b, atol=1e-4)
    assert (tuned.match, tuned.checked, tuned.stale) == ("exact", True, False)
    assert [report.trials for report in reports] == [*range(1, 11), 10]
    assert reports[-1].phase == "finals" and reports[-1].peak_share > 0

    renamed = {"program": "Z[p,q]=sum[r](L[p,r]*R[r,q])", "inputs": {"R": [29, 41], "L": [37, 29]}}
    found = tw.lookup(renamed)
    assert (found.match, found.schedule, found.latency_s) == (
        "exact",
        tuned.schedule,
        tuned.latency_s,
    )
    np.testing.assert_array_equal(found(b, a), tuned(a, b))

    first = results.trials(TASK)
    outcome = tune_task(TASK, Budget(trials=25), results)
    both = results.trials(TASK)
    assert outcome.earlier_trials == 10 and both[:10] == first
    assert len({trial.schedule for trial in both}) == 35
    assert not psutil.Process().children()


def test_one_trial_is_enough(results):
    assert tw.tune(WORK, trials=1, threads=1).latency_s > 0
    assert len(results.trials(Task.parse(WORK, threads=1))) == 1


def test_a_tiny_space_ends_at_once(results):
    outcome = tune_task(Task.parse(matmul(1, 1, 1)), Budget(seconds=3600), results)
    assert (outcome.ending, outcome.statuses.total()) == ("exhausted", 1)
    assert tw.tune(matmul(1, 1, 1), trials=5).schedule == outcome.answer.schedule
    assert len(results.trials(Task.parse(matmul(1, 1, 1)))) == 1


def test_a_stored_best_that_is_not_beaten_stays_as_it_is(results, monkeypatch):
    tw.tune(WORK, trials=3)
    first = results.best(TASK)
    stored = results.publish(TASK, Best(first.schedule, 1e-7), first)  # clean, on any machine
    monkeypatch.setattr(finals, "_NOISE", 1.0)
    assert tw.tune(WORK, trials=3).schedule == stored.schedule
    assert results.best(TASK) == stored


def test_when_every_candidate_fails_the_causes_are_counted(faults, caplog):
    faults("segfault", "wrong", "wrong")
    with pytest.raises(
        tw.TuningError, match=r"all 3 candidates failed: 2 wrong \(off by one\); 1 crashed"
    ):
        tw.tune(WORK, trials=3)
    assert "This is a bug in Tilewright" in caplog.text and '"schedule"' in caplog.text
    assert tw.lookup(WORK).match == "predicted"


def test_a_wrong_candidate_is_recorded_and_never_served(faults, results):
    faults("wrong", "fine", "wrong")
    kernel = tw.tune(WORK, trials=3)
    assert [trial.status for trial in results.trials(TASK)] == ["wrong", "ok", "wrong"]
    assert kernel.schedule == results.trials(TASK)[1].schedule


def test_an_interrupt_stores_the_best_so_far_and_goes_on(results):
    def interrupt(progress):
        if progress.trials == 3 and progress.phase != "finals":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tw.tune(WORK, seconds=3600, progress=interrupt)
    assert len(results.trials(TASK)) >= 3 and tw.lookup(WORK).checked


@pytest.mark.slow
def test_a_result_of_an_older_generator_runs_is_stale_and_is_refreshed(database):
    tw.tune(WORK, trials=2)
    with database.writing() as connection:
        for table in (tables.trials, tables.best_schedules):
            connection.execute(sa.update(table).values(generator_version=0))
    stale = tw.lookup(WORK)
    assert (stale.match, stale.stale, stale.latency_s, stale.checked) == (
        "exact",
        True,
        None,
        False,
    )
    a, b = random_inputs(WORK)
    np.testing.assert_allclose(stale(a, b), a @ b, atol=1e-4)
    assert not tw.tune(WORK, trials=2).stale


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seconds": 0}, "seconds must be above 0"),
        ({"seconds": float("nan")}, "seconds must be above 0"),
        ({"seconds": "5"}, "seconds must be above 0"),
        ({"trials": -1}, "trials must be from 1"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"threads": 1000}, "set threads to at most"),
        (
            {"target": "cpu:neon" if TASK.target.architecture == "x86_64" else "cpu:avx2"},
            "cannot tune for",
        ),
        ({"progress": "yes"}, "progress must be"),
    ],
)
def test_bad_options_are_refused_before_anything_is_stored(options, cause, db_path):
    with pytest.raises(tw.InputError, match=cause):
        tw.tune(WORK, **options)
    assert not db_path.exists()


def test_the_breakdown_accounts_for_the_whole_run(results):
    outcome = tune_task(TASK, Budget(trials=3), results)
    assert outcome.breakdown_s.keys() >= {
        "start-up",
        "search",
        "compile",
        "check",
        "time",
        "finals",
    }
    assert sum(outcome.breakdown_s.values()) == pytest.approx(outcome.elapsed_s, rel=0.05)
