"""Damage to one row or page stays there, and never reaches a backup."""

import random
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

import tilewright as tw
from db import tables
from db.catalog import Catalog
from db.claims import claim_next
from db.connection import Database
from db.damage import DamagedDatabaseError
from db.jobs import JobOrder, JobQueue
from db.pruning import count_rows
from db.results import Results
from db.soundness import require_whole
from tensor_ir.entries import Entry
from tests.building import matmul
from tests.storing import store
from tilewright.cli import maintenance


@pytest.fixture
def stored(db_path):
    """Two results in a file that is closed."""
    with Database(db_path) as database:
        return store(database, 8), store(database, 9)


def run_sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def zero_page_of(path, table):
    ((page,),) = run_sql(path, "SELECT rootpage FROM sqlite_master WHERE name = ?", table)
    ((size,),) = run_sql(path, "PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))


@pytest.mark.parametrize(
    "change",
    [
        "schedule = 'z' || substr(schedule, 2)",
        "schedule = '[]'",
        "schedule = replace(schedule, 'a0', 'a7')",
        "schedule = CAST(x'ff' AS TEXT)",
        "latency_s = 'soon'",
        "latency_s = -1",
    ],
)
def test_a_damaged_result_counts_as_none_until_it_is_tuned_again(stored, db_path, caplog, change):
    damaged, whole = stored
    run_sql(db_path, f"UPDATE best_schedules SET {change} WHERE task_key = ?", damaged.key)
    with Database(db_path) as database, closing(Catalog(database)) as catalog:
        assert catalog.stored(damaged) is None and Results(database).best(damaged) is None
        assert catalog.stored(whole).latency_s == 1e-3
        with pytest.raises(DamagedDatabaseError, match="damaged row of best_schedules"):
            require_whole(database)
        store(database, 8, 0.5)
        assert catalog.stored(damaged).latency_s == 0.5
    assert f"{db_path} has a damaged result" in caplog.text


def test_a_lookup_passes_over_a_damaged_neighbour(stored, db_path):
    run_sql(db_path, "UPDATE best_schedules SET schedule = 'z' || substr(schedule, 2)")
    assert tw.lookup(matmul(10, 8, 8), target="cpu:avx2").match == "predicted"


@pytest.mark.parametrize("seed", range(3))
def test_a_changed_byte_in_any_text_is_passed_over_or_named(stored, db_path, seed):
    rng, whole = random.Random(seed), db_path.read_bytes()
    for table in (tables.workloads, tables.targets, tables.tasks, tables.trials):
        for column in (c.name for c in table.columns if not c.primary_key):
            place = rng.randint(1, 30)
            changed = f"substr({column}, 1, {place - 1}) || '~' || substr({column}, {place + 1})"
            run_sql(db_path, f"UPDATE {table.name} SET {column} = {changed} WHERE rowid = 1")
            with Database(db_path) as database:
                results = Results(database)
                assert len(results.trials(stored[1])) == 3
                assert len(results.trials(stored[0])) >= 2
                assert results.best(stored[1]).latency_s == 1e-3
                assert len(results.family(stored[1])) <= 1
                assert len(Catalog(database).latest(None, 10)) <= 2
            db_path.write_bytes(whole)


def test_a_damaged_job_fails_and_holds_up_no_other(database):
    queue, task = JobQueue(database), store(database, 8)
    first, second = (
        queue.submit(JobOrder([Entry(task.workload)], task.target, seconds)) for seconds in (1, 2)
    )
    with database.writing() as connection:
        connection.execute(
            sa.update(tables.job_workloads).filter_by(job_id=first.id).values(workload="{")
        )
    assert claim_next(database, lambda wanted: wanted).job_id == second.id
    with pytest.raises(DamagedDatabaseError, match=f"job {first.id} is damaged"):
        queue.get(first.id)


@pytest.mark.parametrize("table", ["trials", "best_schedules", "sqlite_autoindex_tasks_1"])
def test_a_damaged_database_replaces_no_copy_and_restores_nowhere(stored, db_path, tmp_path, table):
    maintenance.back_up(db_path, good := tmp_path / "nightly.db", False)
    before = good.read_bytes()
    zero_page_of(db_path, table)
    for attempt in (
        lambda: maintenance.back_up(db_path, good, True),
        lambda: maintenance.export(db_path, good, False, True, True),
        lambda: maintenance.export(db_path, good, True, True, True),
        lambda: maintenance.restore(tmp_path / "new.db", db_path),
        lambda: maintenance.merge(good, db_path, False),
    ):
        with pytest.raises(DamagedDatabaseError, match="is damaged"):
            attempt()
    assert good.read_bytes() == before


def test_what_is_whole_can_be_saved(stored, db_path, tmp_path, capsys):
    run_sql(db_path, "UPDATE best_schedules SET schedule = '{' WHERE task_key = ?", stored[0].key)
    zero_page_of(db_path, "trials")
    maintenance.back_up(db_path, saved := tmp_path / "saved.db", False, skip_damaged=True)
    assert "Left out 1 row(s) of best_schedules" in capsys.readouterr().err
    with Database(saved) as database:
        require_whole(database)
        assert count_rows(database)["schedules"] == 1 and Results(database).best(stored[1])


def test_an_emptied_file_is_not_backed_up_as_an_empty_database(db_path, tmp_path):
    db_path.touch()
    with pytest.raises(tw.InputError, match="the file is empty"):
        maintenance.back_up(db_path, tmp_path / "nightly.db", True)
