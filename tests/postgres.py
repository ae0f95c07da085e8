"""A PostgreSQL server of the tests' own, on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.building import require_program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        self._control = str(debian[-1]) if debian else require_program("pg_ctl")
        self._folder, self._port, self._numbers = tempfile.mkdtemp(), free_port(), itertools.count()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("init", "-o", "--auth=trust --username=tester --no-sync --encoding=UTF8")
        self.start()

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        self._run("start", "--wait", "-o", options, "-l", f"{self._folder}/log")

    def stop(self):
        """Abruptly, as in a crash."""
        self._run("stop", "--mode=immediate")

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        name, server = f"test{next(self._numbers)}", f"postgresql://tester@127.0.0.1:{self._port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, *words):
        command = [self._control, *words, "-D", f"{self._folder}/data"]
        subprocess.run(
            command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL
        )
