import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from codegen import GENERATOR_VERSION
from db import tables
from db.catalog import Catalog
from db.connection import Database
from db.engines import has_safe_wal
from db.results import Best, Results
from tensor_ir.disturbance import Disturbed, is_disturbed
from tensor_ir.errors import DatabaseError, DatabaseUnavailableError
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tests.building import matmul, schedule, stage
from tests.storing import store

TASK = Task.parse(matmul(8, 8, 8), "cpu:avx2")
FIRST, SECOND, THIRD = (
    schedule(TASK.workload, stage("s0", f"a0:{n} a0:1 a1:1 | r0:1")) for n in (2, 3, 4)
)


def test_the_migrations_build_todays_tables(database):
    with database.reading() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": tables.VERSION_TABLE}
        )
        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_a_database_of_the_first_revision_opens_whole(db_path):
    config = Config()
    config.set_main_option("script_location", str(Path(tables.__file__).with_name("migrations")))
    engine = sa.create_engine(f"sqlite:///{db_path}")
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        trial = {
            "id": 1,
            "task_key": TASK.key,
            "generator_version": GENERATOR_VERSION,
            "code_key": "c",
        }
        trial |= {
            "schedule_key": FIRST.key,
            "schedule": json.dumps(FIRST.to_json()),
            "status": "ok",
        }
        trial |= {"latency_s": 0.5, "detail": "", "created_at": 0}
        workload = {
            "key": "w",
            "family_key": "f",
            "name": "",
            "definition": '{"inputs": [["in0", [8, 4]]]}',
        }
        connection.execute(
            sa.table("workloads", *map(sa.column, workload)).insert().values(workload)
        )
        connection.execute(sa.table("trials", *map(sa.column, trial)).insert().values(trial))
    engine.dispose()
    with Database(db_path) as database:
        assert Results(database).trials(TASK) == [Trial(FIRST, Status.OK, 0.5, "c")]
        with database.reading() as connection:
            assert connection.scalar(sa.select(tables.workloads.c.size)) == 5


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def newer_release(path):
    Database(path).close()
    run_sql(path, f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("name,m,n,k\n" * 50), "is not a Tilewright database"),
        (lambda path: path.write_text("x"), "is not a Tilewright database"),
        (
            lambda path: run_sql(path, "CREATE TABLE invoices (id)"),
            r"holds other tables \(invoices\)",
        ),
        (newer_release, "written by a newer release"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_untouched(db_path, make, cause):
    make(db_path)
    before = db_path.read_bytes()
    with pytest.raises(DatabaseError, match=cause):
        Database(db_path)
    assert db_path.read_bytes() == before


def test_other_bad_locations(tmp_path):
    (tmp_path / "file").touch()
    for location, cause in [
        (tmp_path, "is a folder"),
        (tmp_path / "file" / "x.db", "cannot create"),
        ("sqlite://", "in-memory"),
        ("://", "well-formed"),
        (3, "file path or an SQLAlchemy URL"),
        ("mysql://me:secret@127.0.0.1/x", r"me:\*\*\*@"),
    ]:
        with pytest.raises(DatabaseError, match=cause):
            Database(location)


def test_a_path_and_its_url_are_one_database(tmp_path):
    path = tmp_path / "new folder" / "é.db"
    with Database(path) as by_path, Database(f"sqlite:///{path}") as by_url:
        Results(by_path).register(TASK)
        Results(by_path).publish(TASK, Best(FIRST, 1.0), None)
        assert Results(by_url).best(TASK) == Best(FIRST, 1.0)


def test_a_trial_is_recorded_at_most_once(results):
    trials = [Trial(FIRST, Status.OK, 0.5, "abc"), Trial(SECOND, Status.CRASHED, detail="SIGSEGV")]
    results.register(TASK)
    results.register(TASK)
    for trial in [*trials, Trial(FIRST, Status.OK, 0.1)]:
        results.add_trials(TASK, [trial])
    assert results.trials(TASK) == trials


def test_a_failed_transaction_leaves_nothing(database):
    with pytest.raises(DatabaseError, match=r"(?i)foreign key"), database.writing() as connection:
        connection.execute(sa.insert(tables.targets).values(key="t", description={}))
        connection.execute(
            sa.insert(tables.tasks).values(key="k", workload_key="none", target_key="t", threads=1)
        )
    with database.reading() as connection:
        assert not connection.execute(sa.select(tables.targets)).all()


def test_a_winner_does_not_replace_a_faster_one_that_it_never_met(results):
    results.register(TASK)
    first = results.publish(TASK, Best(FIRST, 1.0), None)
    assert results.publish(TASK, Best(SECOND, 1.5), None) == first
    assert results.publish(TASK, Best(THIRD, 1.2), first) == results.best(TASK) == Best(THIRD, 1.2)


def test_a_clean_winner_outlasts_a_disturbed_one_that_it_never_met(database, results):
    results.register(TASK)
    results.publish(TASK, Best(FIRST, Disturbed(1.0)), None)
    assert is_disturbed(results.best(TASK).latency_s)
    with closing(Catalog(database)) as catalog:
        assert is_disturbed(catalog.stored(TASK).latency_s)
        assert is_disturbed(catalog.latest(None, 1)[0].latency_s)
    clean = results.publish(TASK, Best(SECOND, 1.5), None)
    assert results.publish(TASK, Best(THIRD, Disturbed(1.2)), None) == clean == Best(SECOND, 1.5)


def test_the_model_does_not_learn_from_a_disturbed_trial(results):
    results.register(TASK)
    results.add_trials(
        TASK, [Trial(FIRST, Status.OK, Disturbed(1.0)), Trial(SECOND, Status.OK, 2.0)]
    )
    assert [is_disturbed(trial.latency_s) for trial in results.trials(TASK)] == [True, False]
    assert list(results.learning.schedules(TASK).values()) == [SECOND]


def test_writers_take_turns(database):
    def count():
        for _ in range(20):
            with database.writing() as connection:
                value = connection.scalar(sa.select(tables.properties.c.value))
                connection.execute(sa.update(tables.properties).values(value=value + 1))

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: count(), range(4)))
    assert Catalog(database).changes() == 80


def test_a_newer_releases_database_is_refused_on_any_server(database):
    with database.writing() as connection:
        connection.exec_driver_sql(f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(DatabaseError, match=r"newer release \(revision 9999"):
        Database(database.location)


def test_a_crashs_last_words_may_hold_anything(results):
    results.register(TASK)
    results.add_trials(TASK, [Trial(FIRST, Status.CRASHED, detail="a\0b")])
    assert results.trials(TASK)[0].detail == "a b"


def test_a_large_family_is_narrowed_to_the_closest_in_size(database, results, monkeypatch):
    monkeypatch.setattr("db.results._RELATIVES", 2)
    for m in (5, 10, 20, 40, 80, 160, 320):
        store(database, m, trials=1)
    family = results.family(Task.parse(matmul(50, 8, 8), "cpu:avx2"))
    assert sorted(winner.input_shapes[0][0] for winner in family) == [20, 40, 80, 160]


def test_postgresql_may_restart_between_transactions(postgres):
    with Database(postgres.new_database()) as database:
        task = store(database, 8)
        postgres.stop()
        try:
            with pytest.raises(
                DatabaseUnavailableError, match="cannot use the database postgresql"
            ):
                Results(database).best(task)
        finally:
            postgres.start()
        assert Results(database).best(task).latency_s == 1e-3


@pytest.mark.parametrize(
    ("version", "is_safe"),
    [
        ((3, 40, 1), False),
        ((3, 44, 6), True),
        ((3, 45, 9), False),
        ((3, 51, 2), False),
        ((3, 52, 0), True),
    ],
)
def test_wal_is_only_for_versions_with_its_fix(version, is_safe):
    assert has_safe_wal(version) == is_safe


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://tester:hunter2@127.0.0.1:{port}/none",
        "postgresql://tester@127.0.0.1:{port}/none?password=hunter2",
        "postgresql://tester@127.0.0.1:{port}/none?sslpassword=hunter2",
        "postgresql://tester:a@hunter2@127.0.0.1:{port}/none",
    ],
)
def test_no_message_shows_a_password(postgres, form):
    location = form.format(port=sa.make_url(postgres.new_database()).port)
    with pytest.raises(DatabaseError) as raised:
        Database(location)
    assert "hunter2" not in str(raised.value)


def test_a_read_only_postgresql_is_an_outage_that_passes(postgres):
    with Database(postgres.new_database()) as database:
        alter = f"ALTER DATABASE {database.url.database} SET default_transaction_read_only ="
        database.maintain(f"{alter} on")
        database.disconnect()
        with pytest.raises(DatabaseUnavailableError, match="read-only"):
            store(database, 8)
        database.maintain("SET default_transaction_read_only = off")
        database.maintain(f"{alter} off")
        assert Results(database).best(store(database, 8))
