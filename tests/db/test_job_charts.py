import sqlalchemy as sa

from db import job_charts, tables
from db.claims import claim_next
from db.jobs import JobOrder, JobQueue
from tensor_ir.entries import Entry
from tests.storing import store


def test_a_curve_starts_at_the_stored_result_and_is_read_in_parts(database):
    task = store(database, 8)
    job = JobQueue(database).submit(JobOrder([Entry(task.workload)], task.target, 10))
    claim = claim_next(database, lambda wanted: wanted)

    def report(*points):
        for spent_s, best_s in points:
            figures = {"elapsed_s": spent_s, "trials": 1, "best_s": best_s}
            claim.report("progress", {"position": 0, "name": "a"} | figures, spent_s)

    claim.set_results({0: {"name": "a", "latency_s": 9.0}})
    report((0.5, None))
    assert job_charts.job_curves(database, job.id, 0) == {"curves": {0: [(0, 9)]}, "last_event": 0}
    report((1, 8.0), (2, 8.0), (3, 5.0), (4, 5.0), (5, 5.0))
    claim.set_results({0: {"name": "a", "latency_s": 6.0}})
    first = job_charts.job_curves(database, job.id, 0)
    assert first["curves"] == {0: [(0, 9), (1, 8), (3, 5)]}
    report((6, 3.0), (7, 4.0))
    assert job_charts.job_curves(database, job.id, first["last_event"])["curves"] == {
        0: [(6, 3), (7, 4)]
    }
    if database.path:
        with database.writing() as connection:
            connection.exec_driver_sql("UPDATE job_events SET data = replace(data, '3.0', '}')")
        assert (7, 4) in job_charts.job_curves(database, job.id, 0)["curves"][0]


def test_a_sample_is_spread_over_all_the_trials(database, monkeypatch):
    monkeypatch.setattr(job_charts, "SAMPLED_TRIALS", 2)
    task = store(database, 8, 1.0, trials=6)
    with database.writing() as connection:
        connection.execute(sa.update(tables.trials).values(predicted_s=2.0))
    sample = job_charts.sampled_trials(database, task_key=task.key)
    assert sample == {"trials": 6, "sampled": 2, "pairs": [[2, 1], [2, 4]]}
