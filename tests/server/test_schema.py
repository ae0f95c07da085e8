import subprocess
import sys
from pathlib import Path

import pytest

from db.connection import Database
from tests.processes import Daemon
from tests.storing import store


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(postgres, tmp_path):
    """On PostgreSQL, which is stricter than SQLite about the values that reach it."""
    with Database(postgres.new_database()) as database:
        store(database, 8)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Daemon("serve", "--port", 0, "--db", database.location, "--no-runner") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"), "run", f"{server.address}/openapi.json",
            "--checks", checks, "--max-examples", "40", "--seed", "1", "--no-color",
            "--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all",
            "--exclude-operation-id", "follow_job",  # a queued job's stream never ends
        ]  # fmt: skip
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:]
