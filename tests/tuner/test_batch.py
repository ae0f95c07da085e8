"""A batch, with a measurer that only pretends."""

import time

from tensor_ir.entries import parse_entries
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tests.building import matmul
from tests.pretending import PretendMeasurer
from tilewright.sources import Unwatched
from tuner.batch import Batch
from tuner.budget import Budget
from tuner.lookup import lookup


def test_a_workloads_first_trial_is_what_a_lookup_gave(results):
    entries = parse_entries([matmul(48, 32, 16), {"op": "softmax", "m": 8, "n": 64}])
    tasks = [Task(entry.workload, host_target()) for entry in entries]
    untuned = [lookup(task, results).schedule for task in tasks]
    measurer = PretendMeasurer(lambda: None)
    Batch(entries, host_target(), results, lambda _: measurer, Unwatched()).run(
        Budget(trials=2), time.monotonic()
    )
    assert [results.trials(task)[0].schedule for task in tasks] == untuned
