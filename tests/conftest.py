import signal

import pytest

from db.connection import Database
from db.results import Results
from measure.measurer import Measurer
from tests.postgres import Postgres


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and the commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def db_path(tmp_path, monkeypatch):
    """No test touches the user's own database or cache."""
    path = tmp_path / "test.db"
    monkeypatch.setenv("TILEWRIGHT_DB", str(path))
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return path


@pytest.fixture
def database(db_path):
    with Database(db_path) as opened:
        yield opened


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(params=["sqlite", "postgresql"])
def any_database(request, db_path):
    is_file = request.param == "sqlite"
    with Database(
        db_path if is_file else request.getfixturevalue("postgres").new_database()
    ) as opened:
        yield opened


@pytest.fixture
def results(database):
    return Results(database)


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Call it with what is to happen to the next candidates: fine, segfault, hang or wrong."""
    path = tmp_path / "faults"
    monkeypatch.setenv("FAULTS", str(path))
    monkeypatch.setattr(Measurer, "run_service", "tests.measure.faulty_services:FaultyRunService")
    return lambda *words: path.write_text(" ".join(words))
