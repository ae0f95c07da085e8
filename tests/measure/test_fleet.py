"""A fleet's measurer against workers that answer on cue, and a real cluster on loopback."""

import asyncio
import gc
import json
import math
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from distributed.client import AllExit

import tilewright as tw
from db.results import Results
from measure.fleet import joining
from measure.fleet.certificates import make_certificates
from measure.fleet.joining import Cluster
from measure.fleet.measurer import FleetMeasurer
from tensor_ir.errors import InputError, NoWorkerError
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tests.building import matmul
from tests.processes import Daemon, run, wait_for
from tests.storing import rows_of

TASK = Task.parse(matmul(64, 8, 8))
SCHEDULES = [rows_of(TASK, rows) for rows in range(2, 8)]


@pytest.fixture
def fleet():
    """Worker a answers at once, two trials at a time. Worker b keeps its orders."""
    state = SimpleNamespace(workers=["a", "b"], kept=[], asked=[])

    def submit(worker, method, brief, schedules, *_):
        state.asked.append((worker, method))
        answer = [Trial(schedule, Status.OK, 1.0) for schedule in schedules[:2]]
        future = Future()
        if worker == "a":
            future.set_result(answer if method == "measure" else {schedules[0]: [1.0]})
        else:
            state.kept.append(lambda: future.set_result(answer))
        return future

    state.measurer = FleetMeasurer(TASK, lambda: list(state.workers), submit)
    return state


def test_a_lost_workers_candidates_go_to_another_and_its_late_answer_to_no_one(fleet):
    trials = [t for batch in fleet.measurer.timing_batches(SCHEDULES, math.inf) for t in batch]
    assert fleet.measurer.outstanding and fleet.kept
    fleet.workers.remove("b")
    for answer_late in fleet.kept:
        answer_late()
    trials += fleet.measurer.measure([], math.inf)
    assert sorted(trial.schedule.key for trial in trials) == sorted(s.key for s in SCHEDULES)
    assert fleet.measurer.race(SCHEDULES, 1, math.inf) and fleet.asked[-1] == ("a", "race")


def test_with_no_worker_left_it_gives_up(fleet, monkeypatch):
    monkeypatch.setattr("measure.fleet.measurer._PATIENCE_S", 0)
    fleet.workers.clear()
    with pytest.raises(NoWorkerError, match="has left"):
        list(fleet.measurer.measure(SCHEDULES, math.inf))


@pytest.mark.parametrize(("ending", "is_logged"), [(AllExit, False), (ValueError, True)])
def test_the_wait_for_a_lost_answer_ends_quietly_and_a_fault_does_not(caplog, ending, is_logged):
    async def fail():
        raise ending()

    async def abandon():
        await asyncio.wait([asyncio.create_task(fail())])

    joining.configure_dask()
    asyncio.run(abandon())
    gc.collect()
    assert ("never retrieved" in caplog.text) == is_logged


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("192.0.2.1:8786", "needs --certificates"),
        ("tls://127.0.0.1:1", "needs --certificates"),
        ("http://127.0.0.1", "is like tls://"),
        ("127.0.0.1:port", "is like tls://"),
    ],
)
def test_an_unsafe_or_malformed_address_is_refused_before_any_connection(address, cause):
    with pytest.raises(InputError, match=cause):
        Cluster.parse(address, None)


@pytest.mark.slow
def test_a_real_cluster_with_mutual_tls_and_a_worker_killed_half_way(
    database, tmp_path, monkeypatch
):
    monkeypatch.setenv("TILEWRIGHT_CERTIFICATES", str(keys := tmp_path / "keys"))
    with (
        Daemon("cluster", "--port", 0) as scheduler,
        Daemon("serve", "--port", 0, "--cluster", scheduler.address) as server,
        tw.Client(server.address) as client,
    ):
        job = client.submit(work := matmul(96, 80, 64), trials=60)
        assert job["waiting_for"].endswith("None is present")
        with (
            Daemon("worker", scheduler.address) as first,
            Daemon("worker", scheduler.address) as second,
        ):
            wait_for(
                lambda: first.children() and second.children() and client.job(job)["trials"] >= 12
            )
            assert [worker["job_id"] for worker in client.workers()] == [job["id"]] * 2
            first.kill()
            ended = client.wait(job, 120)
            trials = Results(database).trials(Task.parse(work))
            assert (ended["state"], ended["results"][0]["checked"], len(trials)) == (
                "succeeded",
                True,
                60,
            )
            assert {trial.status for trial in trials} <= {"ok", "duplicate"} and len(
                client.workers()
            ) == 1

            tuned = run(
                "tune",
                "softmax",
                "m=8",
                "n=64",
                "--trials",
                3,
                "--cluster",
                scheduler.address,
                "--json",
            )
            assert json.loads(tuned.stdout)["checked"]

        assert (keys / "member.pem").stat().st_mode & 0o077 == 0
        make_certificates(tmp_path / "other")
        with pytest.raises(NoWorkerError, match="with the same certificates"):
            Cluster.parse(scheduler.address, tmp_path / "other").connect()
        newer = joining.versions() | {"the code generator": "999"}
        monkeypatch.setattr(joining, "versions", lambda: newer)
        with pytest.raises(
            InputError, match=r"has the code generator \d+, and this machine has 999"
        ):
            Cluster.parse(scheduler.address, keys).connect()
