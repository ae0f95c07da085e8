"""Tuning on a machine that is busy or taken, and within its time, with a measurer that pretends."""

import re
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import tilewright as tw
from db.jobs import JobOrder, JobQueue
from db.results import Best
from tensor_ir.disturbance import Disturbed as marked
from tensor_ir.disturbance import is_disturbed
from tensor_ir.entries import parse_entries
from tensor_ir.errors import TuningError
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tests.building import matmul, program
from tests.pretending import PretendMeasurer, PretendSite
from tests.storing import rows_of
from tuner import batch, driver, finals
from tuner.answer import Answer
from tuner.budget import Budget
from tuner.jobs.runner import Runner
from tuner.search import Search
from tuner.summary import summarize
from tuner.tuning import tune_task

WORK = matmul(32, 32, 8)
TASK = Task.parse(WORK)
OLD, NEW = rows_of(TASK, 2), rows_of(TASK, 4)


class Crowded(PretendMeasurer):
    """Its figures are a thousand times too high, and marked, until it has run so many races."""

    def __init__(self, busy_races=float("inf")):
        super().__init__(lambda: None)
        self.busy_races, self.raced = busy_races, []

    def _latency_s(self, schedule):
        latency_s = super()._latency_s(schedule) / 100
        return marked(1e3 * latency_s) if self.busy_races > 0 else latency_s

    def race(self, schedules, seconds, deadline):
        rounds = super().race(schedules, seconds, deadline)
        self.busy_races -= 1
        self.raced += schedules
        return rounds


class Queued(PretendMeasurer):
    """Each turn takes a minute of waiting, and each timing batch a second."""

    def __init__(self, clock, meanwhile=lambda: None):
        super().__init__(lambda: clock.advance(1))
        self._clock, self._meanwhile = clock, meanwhile

    @contextmanager
    def turn(self, timeout_s, keep_waiting):
        keep_waiting("the machine lock")
        self._clock.advance(60)
        self._meanwhile()
        yield keep_waiting("the machine lock")


class Clock:
    """Time all but stands still unless a test moves it."""

    def __init__(self):
        self.now = time.monotonic()

    def advance(self, seconds=1e-6):
        self.now += seconds
        return self.now

    def run_out(self, deadline):
        """What a measurer does that finishes nothing in time."""
        self.now = deadline
        return {}


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", (clock := Clock()).advance)
    return clock


@pytest.fixture(autouse=True)
def little_search(monkeypatch):
    """Which candidates are tried does not matter here."""
    ask = Search.ask
    monkeypatch.setattr(Search, "ask", lambda self, n, effort, *_: ask(self, n, min(effort, 8)))
    monkeypatch.setattr(driver, "exemplars", lambda *_: [])
    monkeypatch.setattr(driver, "adapted_winners", lambda *_: {})


def tune(results, measurer, **budget):
    return tune_task(TASK, Budget(**budget), results, measurer=measurer)


def run_batch(results, works, budget, measurer):
    found = [None] * len(works)
    watcher = SimpleNamespace(
        progress=lambda *_: None, result=found.__setitem__, must_stop=lambda: False
    )
    whole = batch.Batch(parse_entries(works), host_target(), results, lambda _: measurer, watcher)
    whole.run(budget, time.monotonic())
    return found


def run_job(database, clock, meanwhile):
    queue, site = JobQueue(database), PretendSite()
    job_id = queue.submit(JobOrder(parse_entries([WORK]), host_target(), 3)).id
    site.measurer = lambda task, hardware: Queued(clock, lambda: meanwhile(queue, job_id))
    Runner(database, site).start_next_job().join()
    return queue.get(job_id)[0], [event.data for event in queue.events(job_id, 0, 99)[1]]


def test_a_busy_machine_gives_a_marked_result_that_the_next_clean_run_replaces(results, caplog):
    answer = tune(results, Crowded(), trials=3).answer
    assert answer.checked and answer.to_json()["disturbed"] and "machine was busy" in caplog.text
    found = tw.lookup(WORK)
    assert (found.match, found.schedule) == ("exact", answer.schedule)
    assert is_disturbed(found.latency_s)
    disturbed = {trial.schedule for trial in results.trials(TASK)}

    caplog.clear()
    quiet = Crowded(busy_races=0)
    answer = tune(results, quiet, trials=1).answer
    assert answer.latency_s < 2e-7 and not answer.to_json()["disturbed"] and not caplog.text
    assert disturbed <= set(quiet.raced)

    stored = results.best(TASK)
    assert not tune(results, Crowded(), trials=3).answer.is_disturbed
    assert results.best(TASK) == stored


def test_a_final_that_was_disturbed_for_a_moment_is_retaken(results):
    assert not tune(results, Crowded(busy_races=2), trials=1).answer.is_disturbed


def test_a_batch_marks_its_rows_and_retimes_them_first_the_next_time(results, caplog):
    works = [WORK, matmul(16, 8, 8)]
    found = run_batch(results, works, Budget(trials=2), Crowded())
    rows = summarize((result["name"], 1, result) for result in found)["rows"]
    assert all(row["disturbed"] for row in rows) and caplog.text.count("and 1 more") == 1
    found = run_batch(results, works, Budget(trials=2), Crowded(busy_races=0))
    assert [result["disturbed"] for result in found] == [False, False]


@pytest.mark.parametrize(
    ("stored_s", "old", "new", "expected"),
    [
        (2.0, [2.0] * 3, [1.0] * 3, Best(NEW, 1.0)),
        (2.0, [2.0] * 3, [marked(1)] * 3, None),
        (2.0, [marked(9)] * 3, [3.0] * 3, None),  # the incumbent had no fair chance
        (2.0, [marked(9), marked(9), 2.0], [3.0] * 3, None),
        (2.0, [1.5] * 3, [4.0] * 3, None),
        (2e3, [2.0] * 3, [4.0] * 3, Best(OLD, 2.0)),  # an unmarked figure that is plainly wrong
        (marked(1), [2.0, marked(9), 2.0], [40.0] * 3, Best(OLD, 2.0)),
        (marked(9), [marked(5), marked(7), marked(6)], [40.0] * 3, Best(OLD, marked(5))),
        (marked(3), [marked(5)] * 3, [marked(4)] * 3, None),
    ],
)
def test_what_succeeds_a_stored_result(stored_s, old, new, expected):
    assert finals.successor({OLD: old, NEW: new}, Best(OLD, stored_s)) == expected


def test_waiting_for_the_machine_is_explained_and_not_charged(results, clock, caplog):
    outcome = tune(results, Queued(clock), seconds=3)
    assert outcome.elapsed_s - outcome.breakdown_s["waiting"] == pytest.approx(3, abs=1)
    assert outcome.breakdown_s["waiting"] >= 180
    assert caplog.text.count("Waiting for the machine lock.") == 1


def test_a_job_says_what_it_waits_for_and_is_not_charged(database, clock):
    seen = set()

    def look(queue, job_id):
        seen.add(queue.events(job_id, 0, 99)[1][-1].data["waiting_for"])

    job, events = run_job(database, clock, look)
    assert job.state == "succeeded" and job.trials_done and job.spent_s < 4
    assert seen == {"the machine lock"}
    assert [event["waiting_for"] for event in events if "waiting_for" in event][-1] is None


def test_a_job_can_be_cancelled_while_it_waits(database, clock):
    job, _ = run_job(database, clock, JobQueue.cancel)
    assert (job.state, job.trials_done, job.error) == ("cancelled", 0, None)
    assert job.spent_s == pytest.approx(0, abs=0.1)


def test_an_interrupt_while_waiting_stores_a_winner_without_the_lock(results):
    timeouts = []

    class Displaced(PretendMeasurer):
        @contextmanager
        def turn(self, timeout_s, keep_waiting):
            timeouts.append(timeout_s)
            if len(timeouts) == 2:
                raise KeyboardInterrupt
            yield len(timeouts) == 1

    outcome = tune(results, Displaced(lambda: None), trials=100)
    assert outcome.ending == "interrupted" and timeouts[2:] == [1]
    assert results.best(TASK).latency_s == min(t.latency_s for t in results.trials(TASK))


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_a_second_interrupt_still_leaves_a_winner(results, interrupt):
    def stop(*_):
        raise interrupt

    measurer = PretendMeasurer(stop)
    measurer.race = stop
    with pytest.raises(interrupt):
        tune(results, measurer, trials=100)
    assert is_disturbed(results.best(TASK).latency_s)


def test_finals_that_run_out_of_time_still_give_a_result(results, clock):
    measurer = PretendMeasurer(lambda: clock.advance(1))
    measurer.race = lambda schedules, seconds, deadline: clock.run_out(deadline)
    assert tune(results, measurer, seconds=1).answer.is_disturbed


def test_a_slow_kernel_is_not_run_again_past_the_budget(results, clock):
    measurer = PretendMeasurer(lambda: clock.advance(4))
    measurer._latency_s, measurer.race = lambda _: 4.0, lambda *_: pytest.fail("it raced")
    assert tune(results, measurer, seconds=3).answer.latency_s == 4


def test_a_run_too_short_for_one_trial_names_a_budget_that_grows_with_the_work(results, clock):
    def needed_s(size):
        near = "pad(U[t-1,y-1,x], 0) + pad(U[t-1,y+1,x], 0) + pad(U[t-1,y,x+1], 0)"
        work = program(f"U[t:50,y,x] = X[y,x] + 0.25 * ({near})", X=[size, size])
        measurer = PretendMeasurer(lambda: None)
        measurer.timing_batches = lambda schedules, deadline, enough: clock.run_out(deadline)
        with pytest.raises(TuningError, match="no candidate could be checked") as caught:
            tune_task(Task(work, host_target()), Budget(7), results, measurer=measurer)
        return int(re.search(r"allow about (\d+) seconds", str(caught.value))[1])

    assert 9 < needed_s(100) < needed_s(4000)


def test_the_lookups_after_a_batch_have_a_deadline(results, clock, monkeypatch):
    def slow_lookup(task, _):
        clock.advance(1)
        return Answer(task, OLD, "predicted")

    monkeypatch.setattr(batch, "lookup", slow_lookup)
    started, works = clock.now, [matmul(rows, 8, 8) for rows in range(20, 80)]
    found = run_batch(results, works, Budget(2), PretendMeasurer(lambda: clock.advance(4)))
    assert clock.now - started < 1.1 * 2 + 8.5 + 1
    assert {result and result["match"] for result in found} == {"exact", "predicted", None}
