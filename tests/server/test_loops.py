"""Plain loops as a workload of the service, the command line and batch files."""

import json

import pytest

from db.results import Results
from tests.processes import run
from tests.server.test_service import finished

SOURCE = """\
def sweep(steps, A, B):
    for t in range(steps):
        for i in range(1, A.shape[0] - 1):
            B[i] = (A[i - 1] + A[i] + A[i + 1]) / 3
        A, B = B, A
"""
SWEEP = {"loops": SOURCE, "inputs": {"steps": 6, "A": [5000], "B": [5000]}, "dtype": "float64"}


@pytest.mark.slow
def test_a_job_tunes_loops_and_serves_them_as_c(client, served):
    assert client.post("/v1/lookup", json={"workload": SWEEP}).json()["match"] == "predicted"
    accepted = client.post("/v1/jobs", json={"workloads": [SWEEP], "trials": 4})
    job = finished(client, accepted.json()["id"])
    assert (job["state"], job["trials"]) == ("succeeded", 4)
    (result,) = job["results"]
    assert (result["name"], result["checked"]) == ("sweep", True)

    described = client.get(f"/v1/schedules/{result['id']}").json()
    assert described["workload"]["inputs"]["steps"] == 6 and described["formats"] == ["json", "c"]
    assert client.get("/v1/schedules").json()["items"][0]["input_shapes"] == [[5000], [5000]]
    source = client.get(f"/v1/schedules/{result['id']}/export/c").text
    assert "void tw_sweep_run(double *in_A, double *in_B, void *scratch)" in source
    assert Results(served).learning.count("cpu") == 0  # the stored model is one of tensor programs

    larger = SWEEP | {"inputs": {"steps": 6, "A": [6000], "B": [6000]}}
    assert client.post("/v1/lookup", json={"workload": larger}).json()["match"] in (
        "nearest",
        "predicted",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"workload": SWEEP | {"loops": SOURCE.replace("i + 1]", "i + 2]")}}, "reaches index 5000"),
        ({"workload": SWEEP | {"inputs": {"A": [9], "B": [9]}}}, "needs steps"),
        ({"target": "cuda:l4"}, "only for a CPU"),
        ({"format": "halide"}, "it is a loop nest, which only these take: c, json"),
    ],
)
def test_a_refusal_names_its_cause(client, change, message):
    refused = client.post("/v1/lookup", json={"workload": SWEEP} | change)
    assert refused.status_code == 422 and message in refused.text


@pytest.mark.slow
def test_the_command_line_takes_a_python_file_and_a_batch(tmp_path):
    (tmp_path / "sweep.py").write_text(SOURCE)
    words = [tmp_path / "sweep.py", f"inputs={json.dumps(SWEEP['inputs'])}", "dtype=float64"]
    assert "memory" in run("explain", *words).stdout
    assert (
        "s0 (line 4) writes an element of B"
        in run("explain", *words, "--show", "dependences").stdout
    )

    (tmp_path / "batch.json").write_text(
        json.dumps([SWEEP, {"op": "matmul", "m": 8, "n": 8, "k": 8}])
    )
    tuned = run("batch", tmp_path / "batch.json", "--trials", 8)
    assert tuned.returncode == 0 and "sweep" in tuned.stdout
    assert "exact" in run("lookup", *words).stdout
    assert run("db", "export", tmp_path / "all.jsonl").returncode == 0
    assert (
        run("db", "import", tmp_path / "all.jsonl", "--db", tmp_path / "other.db").returncode == 0
    )
    assert "exact" in run("lookup", *words, "--db", tmp_path / "other.db").stdout
