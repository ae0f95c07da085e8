"""`tilewright db`, called in this process."""

import json
import re

import pytest
import sqlalchemy as sa

import tilewright as tw
from db import tables
from db.claims import claim_next
from db.connection import Database
from db.jobs import JobOrder, JobQueue
from db.pruning import Pruning, count_rows, prune
from db.results import Best, Results
from db.studies import Studies
from db.tokens import Tokens
from tensor_ir.disturbance import Disturbed, is_disturbed
from tensor_ir.entries import Entry
from tensor_ir.trial import Roofline, Status, Trial
from tests.building import matmul
from tests.storing import rows_of, store
from tilewright.cli import maintenance


@pytest.mark.parametrize("name", ["all.jsonl", "all.jsonl.gz", "backup.db"])
def test_an_import_merges_and_a_repeat_changes_nothing(database, tmp_path, capsys, name):
    file = tmp_path / name
    with Database(tmp_path / "other.db") as other:
        faster, slower, new = store(other, 8, 1e-4, 4), store(other, 9, 1e-2), store(other, 10)
        Results(other).set_roofline(new.target, Roofline(1e11, 1e10))
        Studies(other).add("study", "gpu", {"block": 8}, None)
    if name.endswith(".db"):
        maintenance.back_up(other.location, file, False)
    else:
        maintenance.export(other.location, file, False, True, False)
    store(database, 8), store(database, 9)
    for expected in ([2, 4, 1], [0, 0, 0]):
        capsys.readouterr()
        maintenance.merge(database.location, file, True)
        assert list(json.loads(capsys.readouterr().out).values()) == expected
    results = Results(database)
    assert [results.best(task).latency_s for task in (faster, slower, new)] == [1e-4, 1e-3, 1e-3]
    assert results.roofline(new.target) == Roofline(1e11, 1e10)


def test_an_import_keeps_the_mark_of_a_disturbed_timing_and_prefers_a_clean_one(database, tmp_path):
    with Database(tmp_path / "other.db") as other:
        clean, contested, new = store(other, 8, 1e-2), store(other, 9), store(other, 10)
        for task in (contested, new):
            stored = Results(other).best(task)
            Results(other).publish(task, Best(stored.schedule, Disturbed(1e-4)), stored)
    maintenance.export(other.location, file := tmp_path / "all.jsonl", False, True, False)
    store(database, 8, Disturbed(1e-3)), store(database, 9)
    maintenance.merge(database.location, file, True)
    found = [Results(database).best(task).latency_s for task in (clean, contested, new)]
    assert (found, list(map(is_disturbed, found))) == ([1e-2, 1e-3, 1e-4], [False, False, True])


def with_last(field, value):
    return lambda text: re.sub(rf'(?s)(.*"{field}":)[^,}}]*', rf"\g<1>{value}", text, count=1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.rsplit("\n", 2)[0], "cut short"),
        (lambda text: text[:-200], "damaged at line 3"),
        (lambda text: text + text, "goes on after its last line"),
        (lambda text: text.replace('"version": 1', '"version": 2', 1), "upgrade Tilewright"),
        (lambda text: "-0.002".join(text.rsplit("0.002", 1)), "record 2 is malformed: -0.002"),
        (lambda text: "op,m\n", "not an export"),
        (with_last("measured_at", "NaN"), "record 2 is malformed: nan is not a positive number"),
        (with_last("created_at", "null"), "record 2 is malformed: None is not a positive number"),
        (with_last("created_at", "9" * 400), "record 2 is malformed: int too large"),
        (with_last("detail", "[]"), r"record 2 is malformed: \[\] is not text"),
    ],
)
def test_a_bad_export_changes_nothing(tmp_path, db_path, damage, cause):
    file = tmp_path / "export.jsonl"
    with Database(tmp_path / "other.db") as other:
        store(other, 8), store(other, 9)
    maintenance.export(other.location, file, False, True, False)
    file.write_text(damage(file.read_text()))
    with pytest.raises(tw.InputError, match=cause):
        maintenance.merge(None, file, False)
    with Database(db_path) as database:
        assert not any(count_rows(database).values())


def test_a_bundle_gives_the_same_answers_and_never_changes(database, tmp_path):
    bundle = tmp_path / "bundle.db"
    store(database, 16), store(database, 64)
    maintenance.export(database.location, bundle, True, True, False)
    frozen = bundle.read_bytes()
    for work in (matmul(16, 8, 8), matmul(30, 8, 8), {"op": "softmax", "m": 4, "n": 9}):
        live, offline = (
            tw.lookup(work, target="cpu:avx2", db=db) for db in (database.location, bundle)
        )
        assert (live.match, live.origin, live.schedule) == (
            offline.match,
            offline.origin,
            offline.schedule,
        )
    with pytest.raises(tw.DatabaseError, match="frozen bundle"):
        tw.tune(matmul(2, 2, 2), trials=1, db=bundle)
    with pytest.raises(tw.InputError, match="give --force"):
        maintenance.export(database.location, bundle, True, True, False)
    assert bundle.read_bytes() == frozen


def test_a_backup_restores_whole_into_an_empty_database(database, postgres, tmp_path):
    task, file = store(database, 8), tmp_path / "backup.db"
    job = JobQueue(database).submit(JobOrder([Entry(task.workload)], task.target, 1.0))
    _, secret = Tokens(database).create("farm", "read")
    maintenance.back_up(database.location, file, False)
    maintenance.restore(url := postgres.new_database(), file)
    with Database(url) as restored:
        assert Results(restored).trials(task) == Results(database).trials(task)
        assert JobQueue(restored).get(job.id)[0] == job and Tokens(restored).identify(secret)
        assert (
            len(Results(restored).trials(store(restored, 9))) == 3
        )  # its ids go on from the backup's
    with pytest.raises(tw.DatabaseError, match="left untouched"):
        maintenance.restore(url, file)


def test_pruning_spares_best_schedules_and_active_jobs(database):
    task, queue = store(database, 20, trials=5), JobQueue(database)
    for seed, rows in enumerate((10, 11)):
        queue.submit(JobOrder([Entry(task.workload)], task.target, 1.0, seed=seed))
        claim = claim_next(database, lambda wanted: wanted)
        Results(database, claim).add_trials(task, [Trial(rows_of(task, rows), Status.OK, 1.0)])
        if not seed:
            claim.finish(1, None)
    with database.writing() as connection:
        connection.execute(
            sa.update(tables.jobs).values(finished_at=tables.jobs.c.finished_at - 3 * 86400)
        )
        connection.execute(
            sa.update(tables.trials).filter_by(code_key="code0").values(generator_version=0)
        )
    assert prune(database, Pruning(4), False) == {"jobs": 0, "trials": 0}
    assert prune(database, Pruning(stale=True), True) == {"jobs": 0, "trials": 1}
    assert prune(database, Pruning(2, keep_trials=2), False) == {"jobs": 1, "trials": 4}
    assert [trial.latency_s for trial in Results(database).trials(task)] == [2e-3, 3e-3, 1.0]
    assert Results(database).best(task) and count_rows(database)["jobs"] == 1
