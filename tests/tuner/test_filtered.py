"""The counts of what the space's filters left out, on their way to the user."""

import json
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from tensor_ir.entries import parse_entries
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tests.building import matmul
from tests.pretending import PretendMeasurer
from tests.processes import run
from tuner.batch import Batch
from tuner.budget import Budget
from tuner.lookup import lookup
from tuner.messages import JobResult
from tuner.search import Search

# Many of its schedules would add too many terms in a row into one accumulator.
LONG_SUM = matmul(4, 4, 40000)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["tune", "batch"])
def test_the_json_of_a_run_counts_what_each_filter_left_out(command, tmp_path):
    (path := tmp_path / "workload.json").write_text(json.dumps(LONG_SUM))
    printed = json.loads(run(command, path, "--trials", 1, "--json", "-q").stdout)
    filtered = (printed if command == "tune" else printed["results"][0])["filtered"]
    assert filtered["inaccurate_sum"] > 0
    assert list(filtered.values()) == sorted(filtered.values(), reverse=True)


def test_a_batch_adds_up_the_counts_of_a_workloads_slices(results, monkeypatch):
    asks, reported, real_ask = Counter(), [], Search.ask

    def ask(search, count, effort, *_):
        asks[search] += 1
        search._space.rejections.update(rare=1, common=1000)
        return real_ask(search, count, min(effort, 8))

    def on_result(position, result):
        if position == 0:
            reported.append(result["filtered"])

    monkeypatch.setattr(Search, "ask", ask)
    watcher = SimpleNamespace(progress=lambda *_: None, result=on_result, must_stop=lambda: False)
    entries = parse_entries([matmul(32, 32, 8, count=40), matmul(16, 8, 8)])
    measurer = PretendMeasurer(lambda: None)
    batch = Batch(entries, host_target(), results, lambda _: measurer, watcher)
    batch.run(Budget(trials=20), time.monotonic())
    first, *_, last = reported
    assert 0 < first["rare"] < last["rare"] == max(asks.values())
    assert next(iter(last)) == "common"


def test_a_job_result_that_was_stored_without_the_counts_gets_empty_ones(results):
    stored = lookup(Task.parse(matmul(2, 2, 8)), results).to_json() | {"breakdown_s": {}}
    assert JobResult.model_validate(stored).model_dump()["filtered"] == {}
