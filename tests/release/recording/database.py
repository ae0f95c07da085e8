"""Fills every table of a database, by the paths that users take wherever there is one."""

import sqlite3
from contextlib import closing

import tilewright as tw
from cost_model.prior import describe_layer, shipped_prior
from db.connection import Database
from db.learning import StoredModel
from db.results import Best, Results
from db.tokens import Tokens
from db.workers import SeenWorker, announce, live_workers
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tests.processes import Daemon
from tests.release.recording.schedules import ATTENTION, CONVOLUTION, HALF_MATMUL, described
from tuner.spaces import features_of, space_for
from tuner.training.refreshing import extended, load_examples

# A preset, so that the fixtures describe no real machine. Recording therefore needs AVX2.
_CPU = {"target": "cpu:avx2", "threads": 2}
_GPU = {"target": "cuda:h100"}
_DENSE = {"op": "dense", "name": "couche dense é", "m": 24, "n": 40, "k": 32, "activation": "relu"}
_SOFTMAX = {"op": "softmax", "m": 16, "n": 64}
_SUBTRACTION = {"program": "Y[i,j] = b[j] - A[i,j]", "inputs": {"b": [40], "A": [12, 40]}}
_BLOCKS = {"block": [16, 32, 64], "layout": ["rows", "columns"], "unroll": [False, True]}


def fill_database(path):
    """Gives what the tests need to find its contents again."""
    tw.tune(_DENSE, trials=48, db=path, **_CPU)
    contents = _use_the_service(path)
    study = {"configs": _BLOCKS, "key": "local kernel", "device": "A100"}
    best = tw.tune_parameters(measure=_made_up_latency_s, trials=8, db=path, **study)
    contents["study"] = {"definition": study, "trials": 8, "best": list(best)}
    placed = [
        (CONVOLUTION, _CPU, "winograd_4"),
        (ATTENTION, _CPU, "online_softmax"),
        (HALF_MATMUL, _GPU, None),
    ]
    with Database(path) as database:
        results = Results(database)
        _train_model(results)
        for work, where, rewrite in placed:
            _place_winner(results, Task.parse(work, **where), rewrite)
        contents["winners"] = []
        tuned = [(work, _CPU) for work in (_DENSE, _SOFTMAX, _SUBTRACTION)]
        for work, where, *_ in tuned + placed:
            best = results.best(task := Task.parse(work, **where))
            measured = {"latency_s": best.latency_s, "generator_version": best.generator_version}
            contents["winners"].append(described(work, task, [best.schedule]) | measured)
        tokens = Tokens(database)
        contents["secrets"] = {
            scope: tokens.create("farm", scope)[1] for scope in ("read", "admin")
        }
        revoked, contents["secrets"]["revoked"] = tokens.create("old farm", "tune")
        tokens.revoke(revoked.id)
        # The runner announced this machine by name, so a made-up worker takes its place.
        real = [worker.name for worker in live_workers(database)]
        announce(database, [SeenWorker("worker-1", task.target)], real, lasting_s=0)
    with closing(sqlite3.connect(path)) as file:
        file.execute("VACUUM")  # deleted rows would otherwise stay in the file's free pages
    return contents


def recorded_replies(client, contents):
    """What the server answers about everything that is stored, by the path that was asked for."""
    paths = ["/v1/jobs", "/v1/tokens", "/v1/schedules", f"/v1/studies/{contents['served_study']}"]
    for job in contents["jobs"]:
        paths += [f"/v1/jobs/{job['id']}{part}" for part in ("", "/summary", "/trials")]
    return {path: client.get(path).raise_for_status().json() for path in paths}


def _use_the_service(path):
    """Leaves a job that has succeeded, one that was cancelled, one that is queued, and a study."""
    requests = [
        {"workloads": [_SOFTMAX | {"count": 3}, _SUBTRACTION], "trials": 16, "priority": 2, **_CPU},
        {"workloads": [_DENSE], "seconds": 5, **_GPU},
        {"workloads": [HALF_MATMUL], "seconds": 5, **_GPU},
    ]
    study = {"key": "served kernel", "device": "H100", "constraints": ["block <= 32"]}
    with Daemon("serve", "--port", 0, "--db", path) as server, tw.Client(server.address) as client:
        jobs = []
        for number, request in enumerate(requests):
            request = request | {"idempotency_key": f"request-{number}"}
            jobs.append({"request": request, "id": client.submit(**request)["id"]})
        assert client.wait(jobs[0])["state"] == "succeeded"
        client.cancel(jobs[1])
        for ended in jobs[:2]:
            ended["events"] = list(client.events(ended))
        client.tune_parameters(_BLOCKS, _made_up_latency_s, 6, **study)
        study_id = client.request("POST", "/v1/studies", study | {"configs": _BLOCKS})["id"]
    return {"jobs": jobs, "served_study": study_id}


def _made_up_latency_s(config):
    fails = config["layout"] == "columns" and config["unroll"]
    return None if fails else 1e-3 / config["block"]


def _train_model(results):
    """Stores a local layer even though so few trials would not earn one."""
    shipped, examples = shipped_prior("cpu"), load_examples(results.learning, "cpu")
    layer = extended(shipped, "local", examples).layers[-1]
    last = max(entry.last_trial for entry in examples)
    stored = StoredModel(describe_layer(layer, shipped.assumptions), layer.ubjson, last, last)
    results.learning.set_model("cpu", stored)


def _place_winner(results, task, rewrite):
    """Stores a winner that tuning here would not choose, and a failed trial beside it.

    Its latency is the analytical estimate; nothing is measured.
    """
    seeds = space_for(task.workload.program, task.target).seeds()
    winner = next(seed for seed in seeds if rewrite is None or rewrite in seed.rewrites)
    loser = next(seed for seed in seeds if seed != winner)
    latency_s = features_of(task.plan(winner)).estimate_s
    results.register(task)
    failure = Trial(loser, Status.TIMEOUT, detail="a made-up failure")
    results.add_trials(task, [Trial(winner, Status.OK, latency_s, winner.key[:16]), failure])
    results.publish(task, Best(winner, latency_s), None)
