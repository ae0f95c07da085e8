"""A real server on loopback, started by the real command."""

import httpx
import pytest

from db.connection import Database
from tests.processes import Daemon


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Database(tmp_path_factory.mktemp("server") / "served.db") as database:
        yield database


@pytest.fixture(scope="module")
def url(served):
    with Daemon("serve", "--port", 0, "--db", served.location, "--max-queued", 4) as server:
        yield server.address


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as connected:
        yield connected
