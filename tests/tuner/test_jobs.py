"""The job runner and its batches, on both kinds of database."""

import sqlite3

import pytest
import sqlalchemy as sa

from db.claims import MAX_ATTEMPTS
from db.jobs import JobOrder, JobQueue
from db.results import Results
from tensor_ir.entries import parse_entries
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tests.building import matmul
from tests.pretending import PretendSite
from tuner.jobs.runner import Runner
from tuner.summary import as_csv, summarize


@pytest.fixture
def queue(any_database):
    return JobQueue(any_database)


@pytest.fixture
def site():
    return PretendSite()


@pytest.fixture
def run_next(any_database, site):
    runner = Runner(any_database, site)
    return lambda: runner.start_next_job().join()


def submit(queue, *workloads, trials, priority=0):
    return queue.submit(
        JobOrder(parse_entries(workloads), host_target(), None, trials, 0, priority)
    ).id


def test_trials_go_where_the_total_can_fall_most(any_database, queue, run_next):
    works = [matmul(32, 32, 8), matmul(33, 32, 8, count=40), matmul(32, 32, 8, name="twin")]
    job_id = submit(queue, *works, trials=40)
    run_next()
    job, items = queue.get(job_id)
    light, heavy = (
        Results(any_database).count_trials(Task.parse(matmul(m, 32, 8))) for m in (32, 33)
    )
    assert (job.state, job.trials_done, light, heavy) == ("succeeded", 40, 8, 32)
    assert items[2].result == items[0].result | {"name": "twin"}
    rows = summarize((item.workload["name"], item.weight, item.result) for item in items)["rows"]
    assert [row["count"] for row in rows] == [2, 40] and sum(
        r["share"] for r in rows
    ) == pytest.approx(1)


def test_one_failure_does_not_stop_the_rest_and_the_budget_holds(queue, run_next):
    job_id = submit(
        queue, matmul(13, 64, 8, name="doomed"), matmul(9, 8, 8), matmul(2, 8, 8), trials=2
    )
    run_next()
    job, items = queue.get(job_id)
    assert (job.state, job.trials_done) == ("failed", 2)
    assert job.error == "doomed: all 1 candidates failed: 1 crashed (bad luck)"
    assert [item.result.get("match") == "exact" for item in items] == [False, True, False]
    assert items[2].result["schedule"]


def test_an_urgent_job_gets_in_between_two_batches(queue, site, run_next):
    slow = submit(queue, matmul(32, 32, 8), trials=24)
    site.on_timing_batch = lambda: submit(queue, matmul(9, 8, 8), trials=2, priority=1)
    run_next()
    site.on_timing_batch = lambda: None
    paused, (item,) = queue.get(slow)
    assert (paused.state, paused.trials_done, item.result["match"]) == ("queued", 6, "exact")
    run_next()
    assert [job.state for job in queue.latest(None, None, 9)] == ["succeeded", "queued"]
    run_next()
    assert (queue.get(slow)[0].state, queue.get(slow)[0].trials_done) == ("succeeded", 24)


def test_a_cancelled_job_keeps_its_best_so_far(any_database, queue, site, run_next):
    job_id = submit(queue, matmul(32, 32, 8), matmul(9, 8, 8), trials=1000)
    site.on_timing_batch = lambda: queue.cancel(job_id)
    run_next()
    job, items = queue.get(job_id)
    best = Results(any_database).best(Task.parse(matmul(32, 32, 8)))
    assert (job.state, items[0].result["latency_s"], items[1].result) == (
        "cancelled",
        best.latency_s,
        None,
    )


def test_a_fault_of_ours_fails_the_job_and_is_not_tried_again(queue, site, run_next):
    job_id = submit(queue, matmul(9, 8, 8), trials=4)
    site.on_timing_batch = lambda: 1 / 0
    run_next()
    assert queue.get(job_id)[0].error == "ZeroDivisionError: division by zero"


def test_a_name_never_becomes_a_formula():
    table = as_csv(
        summarize([("=1+1", 2, {"latency_s": 0.5, "match": "exact"}), ('@a,"b"', 1, None)])
    )
    assert table.splitlines()[1:] == ["'=1+1,2,exact,0.5,1.0,1.0,,", '"\'@a,""b""",1,,,,,,']


@pytest.mark.slow
def test_a_job_that_meets_a_full_disk_is_queued_again_with_its_trials(database, site, monkeypatch):
    monkeypatch.setattr("tuner.jobs.runner._RETRY_S", 0)
    queue, runner = JobQueue(database), Runner(database, site)
    job_id = submit(queue, matmul(32, 32, 8), trials=24)

    def refuse(*_):
        error = sqlite3.OperationalError("database or disk is full")
        error.sqlite_errorcode = sqlite3.SQLITE_FULL
        raise error

    site.on_timing_batch = lambda: sa.event.listen(sa.Engine, "commit", refuse)
    for _ in range(MAX_ATTEMPTS + 1):  # an outage is no death of its runner
        runner.start_next_job().join()
        sa.event.remove(sa.Engine, "commit", refuse)
        assert queue.get(job_id)[0].state != "failed"
    site.on_timing_batch = lambda: None
    runner.start_next_job().join()
    job = queue.get(job_id)[0]
    assert job.state == "succeeded" and job.trials_done >= 24
