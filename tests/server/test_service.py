import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from server.settings import MAX_BODY_BYTES
from tests.building import matmul, random_inputs
from tests.model_graph.test_onnx import encoder
from tests.processes import run, wait_for
from tests.storing import store
from tuner import messages

FOREIGN = {"target": "cuda:l4"}  # no worker has it, so its jobs wait


def finished(client, job_id):
    def ended():
        job = client.get(f"/v1/jobs/{job_id}").json()
        return job if job["state"] not in ("queued", "running") else None

    return wait_for(ended)


def test_a_job_tunes_each_workload_and_lookup_serves_it(client, served):
    workloads = [
        matmul(20, 32, 16),
        {"name": "twice", "program": "Y[i] = 2 * X[i]", "inputs": {"X": [900]}},
    ]
    assert client.post("/v1/lookup", json={"workload": workloads[0]}).json()["match"] == "predicted"
    accepted = client.post("/v1/jobs", json={"workloads": workloads, "target": "cpu", "trials": 6})
    assert (accepted.status_code, accepted.json()["state"]) == (202, "queued")
    job = finished(client, accepted.json()["id"])
    assert (job["state"], job["trials"]) == ("succeeded", 6)
    answers = [
        client.post("/v1/lookup", json={"workload": w, "match": "exact"}).json() for w in workloads
    ]
    assert all(result.pop("breakdown_s")["compile"] > 0 for result in job["results"])
    assert all(isinstance(result.pop("filtered"), dict) for result in job["results"])
    assert job["results"] == answers and answers[1]["name"] == "twice"
    assert answers[0] == json.loads(
        run("lookup", "matmul", "m=20", "n=32", "k=16", "--json", "--db", served.location).stdout
    )
    exported = client.post("/v1/lookup", json={"workload": workloads[0], "format": "llvm"}).json()
    assert "define void @tw_run" in exported["source"]

    path, result = f"/v1/jobs/{job['id']}", f"/v1/schedules/{answers[0]['id']}"
    messages.JobStatus.model_validate(job)
    assert messages.ScheduleDetail(**client.get(result).json()).roofline["peak_flops"] > 0
    assert client.get(f"{result}/export/llvm").text.startswith('; "matmul", scheduled')
    first = client.get(f"{path}/trials?limit=4").json()
    rest = client.get(f"{path}/trials", params={"cursor": first["next_cursor"]}).json()
    trials = [messages.TrialRecord(**trial) for trial in first["items"] + rest["items"]]
    assert len({trial.id for trial in trials}) == 6 and all(trial.predicted_s for trial in trials)
    assert (
        client.get(f"{path}/summary?format=csv").text.splitlines()[2].startswith("twice,1,exact,")
    )

    events = client.get(f"{path}/events").text.strip().split("\n\n")
    assert {event.split("\n")[1] for event in events} == {
        f"event: {k}" for k in ("state", "progress", "result")
    }
    assert events[-1].endswith('data: {"state": "succeeded"}')
    resumed = client.get(f"{path}/events", headers={"Last-Event-ID": "3"}).text
    assert resumed.strip().split("\n\n") == events[3:]
    metrics = client.get("/metrics").text
    assert (
        'tilewright_lookups_total{match="exact"}' in metrics
        and 'tilewright_workers{kind="cpu"} 1.0' in metrics
    )


def test_a_miss_can_queue_one_job(client):
    request = {"workload": matmul(1, 1, 1), "match": "exact", "tune_on_miss": True}
    first, second = (client.post("/v1/lookup", json=request) for _ in range(2))
    assert first.status_code == 404
    assert second.status_code == 200 or second.json()["job_id"] == first.json()["job_id"]
    assert finished(client, first.json()["job_id"])["state"] == "succeeded"
    assert "job_id" not in client.post("/v1/lookup", json=request).json()


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/lookup", {"workload": matmul(0, 1, 1)}, 422, "m must be from 1"),
        ("/v1/lookup", {"workload": {"program": "Y[i] = Z[i]"}}, 422, "line 1: Z is neither"),
        ("/v1/lookup", {"workload": {"program": "Y = '\ud800'"}}, 422, "line 1"),
        ("/v1/lookup", {"workload": matmul(2, 2, 2), "target": "tpu"}, 422, "unknown target"),
        (
            "/v1/lookup",
            {"workload": matmul(2, 2, 2), "format": "pdf"},
            422,
            "unknown export format",
        ),
        ("/v1/lookup", {"workload": matmul(2, 2, 2), "match": "exact"}, 404, "nothing is stored"),
        ("/v1/lookup", {}, 422, "workload: Field required"),
        ("/v1/lookup", [], 422, "must be a JSON object"),
        ("/v1/lookup", b"{", 400, "not valid JSON"),
        ("/v1/lookup", b"[" * 100_000, 400, "parsing the body"),
        ("/v1/lookup", b" " * (MAX_BODY_BYTES + 1), 413, "larger than the limit"),
        ("/v1/jobs", {"workloads": []}, 422, "at least 1 item"),
        (
            "/v1/jobs",
            {"workloads": [matmul(2, 2, 2), {"op": "fft"}]},
            422,
            "workloads[1]: unknown op",
        ),
        ("/v1/jobs", {"workloads": [matmul(400_000, 400_000, 2)]}, 422, "bytes of memory"),
        (
            "/v1/jobs",
            {"workloads": [matmul(2, 2, 2)], "seconds": float("nan")},
            422,
            "seconds must be",
        ),
        ("/v1/jobs", {"workloads": [matmul(2, 2, 2)], "second": 1}, 422, "second: Extra inputs"),
        (
            "/v1/jobs",
            {"workloads": [matmul(2, 2, 2)], "seconds": 1e5},
            422,
            "allows a job 86,400 seconds",
        ),
        ("/v1/jobs", {"workloads": [matmul(2, 2, 2)] * 1001}, 422, "at most 1000 items"),
        ("/v1/jobs", {"workloads": [matmul(2, 2, 2, count=0)]}, 422, "count must be from 1"),
        (
            "/v1/jobs",
            {"workloads": [matmul(2, 2, 2)], "target": "a" * 32},
            422,
            "no worker or stored result",
        ),
        ("/v1/workloads?name=a.csv", b"op,m,n\nmatmul,1,2", 422, "a.csv, row 2: matmul needs k"),
        ("/v1/studies", {"key": "k", "device": "d", "configs": {"x": []}}, 422, "x needs a list"),
        ("/v1/nothing", {}, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_get_a_problem_that_names_the_cause(client, route, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = client.post(route, content=content, headers={"Content-Type": "application/json"})
    assert (response.status_code, response.headers["content-type"]) == (
        status,
        "application/problem+json",
    )
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v1/jobs/nonesuch", 404),
        ("/v1/jobs/%00/events", 404),
        (f"/v1/jobs/{'0' * 32}/trials", 404),
        (f"/v1/schedules/{'0' * 32}/export/json", 404),
        (f"/v1/studies/{'0' * 32}", 404),
        ("/dashboard/..%2Fapp.py", 404),
        ("/v1/jobs?cursor=MQ", 422),
        ("/v1/schedules?cursor=é", 422),
        ("/v1/schedules?limit=0", 422),
    ],
)
def test_unknown_things(client, path, status):
    response = client.get(path)
    assert (response.status_code, response.headers["content-type"]) == (
        status,
        "application/problem+json",
    )


def test_a_job_with_no_worker_says_so_is_shared_and_counts_against_the_queue(client):
    def submit(m, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        return client.post(
            "/v1/jobs", json={"workloads": [matmul(m, 2, 2)], **FOREIGN}, headers=headers
        )

    jobs = [submit(m, f"key {m}").json() for m in range(1, 5)]
    assert jobs[0]["waiting_for"].startswith("a worker with cuda:l4")
    assert submit(1).json()["id"] == jobs[0]["id"]
    assert (
        submit(5).status_code,
        submit(5).headers["Retry-After"],
        submit(5, "key 1").status_code,
    ) == (429, "30", 422)
    first = client.get("/v1/jobs?state=queued&limit=3").json()
    last = client.get("/v1/jobs", params={"state": "queued", "cursor": first["next_cursor"]}).json()
    assert [job["id"] for job in first["items"] + last["items"]] == [
        job["id"] for job in jobs[::-1]
    ]
    assert {client.post(f"/v1/jobs/{job['id']}/cancel").json()["state"] for job in jobs} == {
        "cancelled"
    }
    assert submit(1, "key 1").json() | {"finished_at": None} == jobs[0] | {
        "state": "cancelled",
        "waiting_for": None,
    }


def test_many_lookups_etags_and_a_cache_that_follows_the_database(client, served):
    def look_up(*workloads, **options):
        body = {"workloads": workloads, "target": "cpu:neon", **options}
        return client.post("/v1/lookups", json=body).json()["results"]

    own = {"trans_b": True}  # a family that no other test stores
    assert look_up(matmul(41, 8, 8, **own), match="nearest")[0]["status"] == 404
    task = store(served, 40, target="cpu:neon", name="100%", **own)
    answers = look_up(
        matmul(40, 8, 8, **own), matmul(41, 8, 8, **own), {"op": "fft"}, match="nearest"
    )
    assert [answer.get("match", answer.get("status")) for answer in answers] == [
        "exact",
        "nearest",
        422,
    ]
    assert look_up(matmul(40, 8, 8, **own), target=task.target.key)[0] == answers[0]

    listing = client.get("/v1/schedules", params={"name": "0%"})
    assert [item["id"] for item in listing.json()["items"]] == [task.key]
    known = {"If-None-Match": listing.headers["ETag"]}
    assert client.get(listing.url, headers=known).status_code == 304
    assert client.delete(f"/v1/schedules/{task.key}").status_code == 204
    assert client.get(listing.url, headers=known).json()["items"] == []


@pytest.mark.slow
def test_the_python_client(url):
    work = matmul(21, 32, 16)
    with tw.Client(url) as client:
        kernel = client.tune(work, trials=2)
        a, b = random_inputs(work)
        np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)
        found, bad, missing = client.lookups([work, {}, matmul(3, 5, 7)], match="exact")
        assert found.schedule == client.lookup(work).schedule == kernel.schedule
        assert isinstance(bad, tw.WorkloadError) and missing.status == 404
        assert len(list(client.trials(next(client.jobs())))) == 2

        job = client.submit(work, target="cuda")
        with pytest.raises(TimeoutError, match="waiting for a worker with any NVIDIA GPU"):
            client.wait(job, 0)
        client.cancel(job)
        assert [event["state"] for event in client.events(job)] == ["queued", "cancelled"]
        with pytest.raises(tw.InputError, match="priority"):
            client.submit(work, priority=10**6)

        def measure(config):
            return None if config["x"] == 1 else 1 + abs(config["x"] - 4)

        study = {"key": "kernel", "device": "toy", "constraints": ["x < 8"]}
        assert client.tune_parameters({"x": range(20)}, measure, 12, **study) == ({"x": 4}, 1)
        assert client.tune_parameters({"x": range(20)}, pytest.fail, 5, **study).config == {"x": 4}


@pytest.mark.slow
def test_the_commands_with_a_server(url, tmp_path):
    (table := tmp_path / "layers.csv").write_text("name,m,n,k,count\na,22,8,8,2\nb,23,8,8,1\n")
    done = run("batch", table, "--op", "matmul", "--trials", 2, "--server", url, "--csv")
    assert [row.split(",")[:3] for row in done.stdout.split()[1:]] == [
        ["a", "2", "exact"],
        ["b", "1", "exact"],
    ]
    assert "a and 1 more" in run("jobs", "--server", url).stdout
    assert "roofline" in run("explain", "matmul", "m=22", "n=8", "k=8", "--server", url).stdout
    failed = run("jobs", "show", "nonesuch", "--server", url)
    assert (failed.returncode, failed.stderr) == (1, "error: there is no job with this id\n")


def test_the_example_client_and_an_uploaded_model(url, client):
    example = Path(__file__).parents[2] / "examples/lookup_client.py"
    assert "'vector'" in subprocess.check_output([sys.executable, example, url], text=True)
    listing = client.post(
        "/v1/workloads?dim=batch=1&dim=length=4", content=encoder().SerializeToString()
    ).json()
    assert (len(listing["workloads"]), listing["covered_flops"]) == (5, 1)


def test_a_stored_result_is_exported_with_the_names_and_order_that_it_was_tuned_with(url, served):
    typed = {"program": "Y[i] = scores[i] - 2 * mask[i]", "inputs": {"mask": [8], "scores": [8]}}
    renamed = {"program": "Z[i] = a[i] - 2 * b[i]", "inputs": {"a": [8], "b": [8]}}
    with tw.Client(url) as client:
        result = client.wait(client.submit(typed, trials=1))["results"][0]["id"]

        def inputs_of(workload=None):
            source = client.export(result, "c", workload)
            return list(dict.fromkeys(re.findall(r"const float \*\w* ?in_(\w+)", source)))

        assert inputs_of() == ["mask", "scores"] and inputs_of(renamed) == ["a", "b"]
        with pytest.raises(tw.InputError, match="computes something other"):
            inputs_of(matmul(8, 8, 8))


def test_a_repeated_request_for_a_token_makes_one(client):
    def create(key, name="farm"):
        return client.post("/v1/tokens", json={"name": name}, headers={"Idempotency-Key": key})

    first = create("1").json()
    assert create("1").json() == first != create("2").json()
    assert create("1", "another").status_code == 422
    assert [t["name"] for t in client.get("/v1/tokens").json()["items"]] == ["farm"] * 2
