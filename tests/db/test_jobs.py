from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import sqlalchemy as sa

from db import tables
from db.claims import MAX_ATTEMPTS, ClaimLostError, claim_next
from db.jobs import JobOrder, JobQueue, QueueFullError
from db.results import Best, Results
from db.tokens import Tokens
from db.workers import SeenWorker, announce, live_workers
from tensor_ir.entries import Entry
from tensor_ir.errors import InputError
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tests.building import matmul
from tests.storing import rows_of

TASK = Task.parse(matmul(8, 8, 8), "cpu:avx2")
ORDER = JobOrder([Entry(TASK.workload, 3)], TASK.target, 1.0)


@pytest.fixture
def queue(database):
    return JobQueue(database)


def claim(database):
    return claim_next(database, lambda wanted: wanted)


def let_leases_run_out(database):
    with database.writing() as connection:
        connection.execute(sa.update(tables.jobs).values(lease_until=database.now - 1))


def test_jobs_run_by_priority_and_only_where_they_can(database, queue):
    ids = [queue.submit(replace(ORDER, seed=n, priority=p)).id for n, p in enumerate((0, 5, 0))]
    assert claim_next(database, lambda wanted: None) is None
    first = claim(database)
    assert (first.job_id, first.items[0].weight) == (ids[1], 3)
    assert {claim(database).job_id for _ in range(2)} == {ids[0], ids[2]}
    assert claim(database) is None


def test_replicas_never_share_a_job_or_queue_a_request_twice(database, queue):
    with ThreadPoolExecutor(6) as pool:
        assert len({job.id for job in pool.map(queue.submit, [ORDER] * 6)}) == 1
        assert sum(found is not None for found in pool.map(claim, [database] * 6)) == 1


def test_a_twin_raises_the_priority_and_an_ended_job_is_not_joined(database, queue):
    first = queue.submit(ORDER)
    assert queue.submit(replace(ORDER, priority=7)) == replace(first, priority=7)
    claim(database).finish(1.0, None)
    assert queue.submit(ORDER).id != first.id


def test_a_receipt_outlives_its_job_and_fits_one_request(database, queue):
    job = queue.submit(ORDER, "receipt")
    claim(database).finish(1.0, None)
    assert (queue.submit(ORDER, "receipt").id, queue.counts()["queued"]) == (job.id, 0)
    with pytest.raises(InputError, match="used for another request"):
        queue.submit(replace(ORDER, seed=1), "receipt")


def test_a_full_queue_still_lets_a_twin_join(queue):
    job = queue.submit(ORDER, most_queued=1)
    assert queue.submit(ORDER, most_queued=1).id == job.id
    with pytest.raises(QueueFullError):
        queue.submit(replace(ORDER, seed=1), most_queued=1)


def test_a_runner_that_was_declared_dead_can_write_nothing(database, queue):
    job = queue.submit(ORDER)
    old = claim(database)
    Results(database, old).register(TASK)
    old.renew(0.4)
    let_leases_run_out(database)
    new, trial = claim(database), Trial(rows_of(TASK, 2), Status.OK, 0.5)
    assert new.job.spent_s == 0.4
    for late in (
        lambda: Results(database, old).add_trials(TASK, [trial]),
        lambda: Results(database, old).publish(TASK, Best(trial.schedule, 0.5), None),
        lambda: old.set_results({0: {"late": True}}),
        lambda: old.finish(1, None),
    ):
        with pytest.raises(ClaimLostError):
            late()
    for _ in range(2):
        Results(database, new).add_trials(TASK, [trial])
    found, (item,) = queue.get(job.id)
    assert (found.state, found.trials_done, item.result) == ("running", 1, None)


def test_attempts_are_capped_unless_they_get_somewhere(database, queue):
    job = queue.submit(ORDER)
    for attempt in range(2 * MAX_ATTEMPTS):
        results = Results(database, claim(database))
        if attempt <= MAX_ATTEMPTS:
            results.register(TASK)
            results.add_trials(TASK, [Trial(rows_of(TASK, attempt + 2), Status.OK, 0.5)])
        let_leases_run_out(database)
    assert claim(database) is None
    assert queue.get(job.id)[0].error == "its runner died 3 times in a row"


def test_cancelling(database, queue):
    queue.cancel((waiting := queue.submit(ORDER)).id)
    assert claim(database) is None
    job, running = queue.submit(ORDER), claim(database)
    assert not running.must_pause(lambda wanted: True)
    queue.cancel(job.id)
    assert running.must_pause(lambda wanted: True) and queue.submit(ORDER).id != job.id
    running.release(0.5)
    assert [queue.get(one.id)[0].state for one in (waiting, job)] == ["cancelled"] * 2
    state, events = queue.events(job.id, 1, 10)
    assert (state, [(e.number, e.data["state"]) for e in events]) == (
        "cancelled",
        [(2, "running"), (3, "cancelled")],
    )


def test_only_a_more_urgent_job_for_the_same_workers_pauses_one(database, queue):
    queue.submit(ORDER)
    running = claim(database)
    queue.submit(replace(ORDER, seed=1))
    queue.submit(replace(ORDER, target="cuda", priority=1))
    assert not running.must_pause(lambda wanted: wanted == TASK.target)
    assert running.must_pause(lambda wanted: wanted == "cuda")


def test_a_job_for_any_gpu_keeps_the_one_that_it_gets(database, queue):
    job, gpu = queue.submit(replace(ORDER, target="cuda")), resolve_target("cuda:l4")
    claim_next(database, lambda wanted: gpu).release(0)
    assert queue.get(job.id)[0].target == gpu


def test_workers_expire_or_leave(database):
    announce(database, [SeenWorker("old", TASK.target)], [], -1)
    announce(database, [SeenWorker(name, TASK.target) for name in "ab"], [], 60)
    announce(database, [SeenWorker("a", TASK.target, "job")], ["b"], 60)
    assert live_workers(database) == [SeenWorker("a", TASK.target, "job")]


def test_tokens_are_stored_hashed_and_can_be_revoked(database):
    tokens = Tokens(database)
    token, secret = tokens.create("farm", "tune")
    with database.reading() as connection:
        assert secret[-43:] not in str(connection.execute(sa.select(tables.tokens)).all())
    assert tokens.identify(secret) == token and token.allows("read") and not token.allows("admin")
    assert tokens.identify(secret[:-43] + "a" * 43) is None and tokens.identify("\0") is None
    assert tokens.revoke(token.id) and not tokens.revoke("none")
    assert tokens.identify(secret) is None
