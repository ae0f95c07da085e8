"""A release's database, export and bundle open whole."""

import gzip
import json

import numpy as np
import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

import tilewright as tw
from codegen import GENERATOR_VERSION
from cost_model.prior import layer_from
from db.connection import Database
from db.learning import Learning
from db.tables import VERSION_TABLE
from db.tokens import Tokens
from tensor_ir.task import Task
from tilewright.cli.main import app

# A restore leaves out which workers were present, and counts changes afresh.
NOT_RESTORED = ("workers", "properties")
# What a reply says of a result changes once the result is stale.
UNTIL_STALE = ("stale", "checked", "latency_s", "total_s", "share")


@pytest.fixture
def stored(release, tmp_path):
    return release.unpack("database.db", tmp_path)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def empty(request, db_path):
    is_file = request.param == "sqlite"
    return db_path if is_file else request.getfixturevalue("postgres").new_database()


def db_command(*words):
    result = CliRunner().invoke(app, ["db", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def tables_in(connection):
    """Every row of every table, read without Tilewright's own idea of the tables."""
    (found := sa.MetaData()).reflect(connection)
    return {
        name: [
            dict(row)
            for row in connection.execute(sa.select(table).order_by(*table.primary_key)).mappings()
        ]
        for name, table in found.tables.items()
        if name != VERSION_TABLE
    }


def tables_as_released(path):
    with sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool).connect() as connection:
        return tables_in(connection)


def assert_holds_rows(location, released):
    """A later release may add columns, tables and rows, but must keep what there was."""
    with Database(location) as database, database.reading() as connection:
        current = tables_in(connection)
    for name, rows in released.items():
        kept = [{column: row[column] for column in rows[0]} for row in current[name] if rows]
        assert [row for row in rows if row not in kept] == [], name


def assert_finds_winners(release, location):
    for winner in release.contents["winners"]:
        kernel = tw.lookup(winner["workload"], target=winner["target"], db=location)
        is_stale = winner["generator_version"] != GENERATOR_VERSION
        assert (kernel.match, kernel.stale) == ("exact", is_stale)
        assert [kernel.schedule.to_json()] == list(winner["schedules"].values())
        assert kernel.latency_s == (None if is_stale else winner["latency_s"])


def assert_contains(current, released, path, ignored=()):
    """Objects in `current` may have more fields; all else is equal."""
    if isinstance(released, dict):
        for key in released.keys() - set(ignored):
            assert key in current, f"{path} lacks {key}"
            assert_contains(current[key], released[key], f"{path} > {key}", ignored)
    elif isinstance(released, list):
        assert len(current) == len(released), path
        for position, (new, old) in enumerate(zip(current, released, strict=True)):
            assert_contains(new, old, f"{path} > {position}", ignored)
    else:
        assert current == released, path


def export_records(path):
    with gzip.open(path) as lines:
        return [json.loads(line) for line in lines][1:-1]


def test_every_row_survives_migration(release, stored):
    released = tables_as_released(stored)
    assert [name for name, rows in released.items() if not rows] == []
    assert_holds_rows(stored, released)
    assert_finds_winners(release, stored)


def test_a_backup_restores_whole(release, stored, empty):
    released, untouched = tables_as_released(stored), stored.read_bytes()
    db_command("restore", stored, "--db", empty)
    assert_holds_rows(empty, {k: rows for k, rows in released.items() if k not in NOT_RESTORED})
    assert_finds_winners(release, empty)
    assert stored.read_bytes() == untouched


@pytest.mark.parametrize("source", ["export", "database"])
def test_an_import_loses_nothing(release, stored, empty, tmp_path, source):
    db_command("import", release.export if source == "export" else stored, "--db", empty)
    assert_finds_winners(release, empty)
    db_command("export", again := tmp_path / "again.jsonl.gz", "--db", empty)
    assert_contains(export_records(again), export_records(release.export), "the export")


def test_a_bundle_answers_lookups_and_never_changes(release, tmp_path):
    bundle = release.unpack("bundle.db", tmp_path)
    released, untouched = tables_as_released(bundle), bundle.read_bytes()
    assert_holds_rows(bundle, released)
    assert_finds_winners(release, bundle)
    winner = release.contents["winners"][0]
    unseen = tw.lookup(winner["workload"] | {"m": 25}, target=winner["target"], db=bundle)
    assert unseen.match in ("nearest", "predicted")
    with pytest.raises(tw.DatabaseError, match="frozen bundle"):
        tw.tune(winner["workload"], trials=1, db=bundle)
    assert bundle.read_bytes() == untouched


def test_a_bundle_imports(release, empty, tmp_path):
    db_command("import", release.unpack("bundle.db", tmp_path), "--db", empty)
    assert_finds_winners(release, empty)


def test_every_trial_is_still_a_legal_schedule_of_its_workload(release):
    tasks = [record for record in export_records(release.export) if record["kind"] == "task"]
    assert len(tasks) == len(release.contents["winners"])
    for record in tasks:
        workload = tw.Workload.from_definition(record["name"], record["definition"])
        task = Task.parse(workload, record["target"])
        assert all(
            task.plan(tw.Schedule.from_json(trial["schedule"])) for trial in record["trials"]
        )


def test_the_trained_model_still_loads(stored):
    """It is passed over once its features are out of date, but it must never count as damaged."""
    with Database(stored) as database:
        model = Learning(database).model("cpu")
    booster = layer_from("local", model.ubjson, model.description).booster
    assert np.isfinite(booster.inplace_predict(np.ones((1, booster.num_features())))).all()


def test_a_study_goes_on_from_its_trials(release, stored):
    recorded = release.contents["study"]
    with tw.Study(**recorded["definition"], db=stored) as study:
        assert (study.trials, list(study.best)) == (recorded["trials"], recorded["best"])


def test_tokens_keep_their_scopes(release, stored):
    secrets = release.contents["secrets"]
    with Database(stored) as database:
        found = {name: Tokens(database).identify(secret) for name, secret in secrets.items()}
    assert found.pop("revoked") is None
    assert [token.scope for token in found.values()] == list(found)


def test_the_server_gives_the_replies_that_the_release_gave(release, url):
    is_stale = release.contents["winners"][0]["generator_version"] != GENERATOR_VERSION
    ignored = ("waiting_for", *(UNTIL_STALE if is_stale else ()))  # the first is only prose
    with tw.Client(url) as client:
        for path, reply in release.contents["replies"].items():
            assert_contains(client.request("GET", path), reply, path, ignored)
        for job in release.contents["jobs"]:
            if "events" in job:
                assert_contains(list(client.events(job)), job["events"], "events", ignored)


def test_a_repeated_request_gets_the_job_that_the_release_gave_it(release, url):
    with tw.Client(url) as client:
        for job in release.contents["jobs"]:
            assert client.submit(**job["request"])["id"] == job["id"]


def test_a_search_finds_each_released_result_by_its_name_and_by_what_its_jobs_called_it(
    release, url
):
    with tw.Client(url) as client:
        asked = [(result["name"], result["id"]) for result in client.schedules()]
        results = (result for job in client.jobs() for result in client.job(job)["results"])
        asked += [
            (result["name"], result["id"]) for result in results if result and result.get("id")
        ]
        assert len(asked) > len(release.contents["winners"])
        for name, key in asked:
            assert key in [result["id"] for result in client.schedules(name=name.upper())]
