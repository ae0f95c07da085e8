"""Results to put in a database without tuning."""

from db.results import Best, Results
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tests.building import matmul, schedule, stage


def rows_of(task, rows):
    return schedule(task.workload, stage("s0", f"a0:{rows} a0:1 a1:1 | r0:1"), threads=1)


def store(database, m, latency_s=1e-3, trials=3, target="cpu:avx2", **more):
    """A product of `m` rows, whose first trial is its best."""
    task, results = Task.parse(matmul(m, 8, 8, **more), target), Results(database)
    results.register(task)
    tried = [
        Trial(rows_of(task, n + 2), Status.OK, latency_s * (n + 1), f"code{n}")
        for n in range(trials)
    ]
    results.add_trials(task, tried)
    results.publish(task, Best(tried[0].schedule, latency_s), None)
    return task
