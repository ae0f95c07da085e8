"""What the service's benchmarks share: a made-up store, a server process and a bare client."""

import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.connection import Database
from db.names import Alias
from db.rows import insert_new, task_rows
from db.search_text import index_texts
from tensor_ir.canonical import describe, digest
from tensor_ir.task import Task
from tuner.spaces import space_for

TARGET, _TRIALS_EACH = "cpu:avx2", 10


def stored_workload(number: int) -> dict[str, Any]:
    a, b, c = (16 + 8 * (number // 50**power % 50) for power in range(3))
    if number % 7:
        return {"op": "matmul", "m": a, "n": b, "k": c}
    return {"op": "conv2d", "c": a, "k": b, "h": c, "w": 28, "r": 3, "s": 3, "pad": 1}


def _name_rows(task: Task, number: int) -> dict[sa.Table, dict[str, Any]]:
    """Gives the rows that `db.names` would store for a result that was measured at time `number`."""
    alias = Alias.of(task.workload)
    texts = index_texts(describe(task.workload.program), [alias])
    place = {"task_key": task.key, "target_key": task.target.key, "measured_at": number}
    return {
        tables.aliases: {"task_key": task.key, "key": alias.key} | alias._asdict(),
        tables.search_index: place | texts,
    }


def fill(database: Database, numbers: range) -> None:
    schedules = {}
    for first in numbers[::1000]:
        rows: dict[sa.Table, list[dict[str, Any]]] = {}
        for number in range(first, min(first + 1000, numbers.stop)):
            name = f"model_{number // 100}.layer_{number % 100}.proj"
            task = Task.parse(stored_workload(number) | {"name": name}, TARGET)
            if (family := task.workload.family_key) not in schedules:
                schedules[family] = (
                    space_for(task.workload.program, task.target).seeds()[0].to_json()
                )
            shared = {"task_key": task.key, "generator_version": GENERATOR_VERSION}
            shared |= {"schedule": schedules[family], "latency_s": 1e-3}
            for table, row in (
                *task_rows(task).items(),
                (tables.best_schedules, shared | {"measured_at": number}),
                *_name_rows(task, number).items(),
            ):
                rows.setdefault(table, []).append(row)
            trial = shared | {"status": "ok", "code_key": "", "detail": "", "created_at": 0}
            for more in range(_TRIALS_EACH):  # the first is the best one
                tried = schedules[family] | {"threads": schedules[family]["threads"] + more}
                own = {"schedule": tried, "schedule_key": digest(tried)}
                rows.setdefault(tables.trials, []).append(trial | own)
        with database.writing() as connection:
            for table, values in rows.items():
                insert_new(connection, table, values)


def post(path: str, body: bytes) -> bytes:
    """The bytes of one request."""
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Connection:
    """Bare HTTP, since a full client would take more time than the server."""

    def __init__(self, port: int, own_address: str = "127.0.0.1") -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), source_address=(own_address, 0))
        self._replies = self.socket.makefile("rb")

    def close(self) -> None:
        self._replies.close()
        self.socket.close()

    def send(self, path: str, body: dict[str, Any]) -> None:
        self.socket.sendall(post(path, json.dumps(body | {"target": TARGET}).encode()))

    def reply(self) -> tuple[int, bytes]:
        status, *lines = itertools.takewhile(bytes.strip, iter(self._replies.readline, b""))
        body = self._replies.read(
            next(int(x[15:]) for x in lines if x.startswith(b"content-length"))
        )
        return int(status.split()[1]), body

    def receive(self) -> bytes:
        status, body = self.reply()
        assert status == 200, body
        return body

    def timed(self, path: str, body: dict[str, Any]) -> tuple[float, bytes]:
        start = time.perf_counter()
        self.send(path, body)
        answer = self.receive()
        return time.perf_counter() - start, answer


@contextmanager
def running_server(location: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "tilewright", "serve", "--port", "0", "--db", location]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            port = int(process.stderr.readline().rsplit(":", 1)[1])
            time.sleep(4)  # until its job runner has loaded
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def exact_lookup(size: int) -> dict[str, Any]:
    return {"workload": stored_workload(random.randrange(size)), "match": "exact"}


def exact_latencies_ms(port: int, size: int, count: int) -> list[float]:
    connection = Connection(port)
    return [1e3 * connection.timed("/v1/lookup", exact_lookup(size))[0] for _ in range(count)]


def percentiles(latencies_ms: list[float]) -> str:
    return f"{statistics.median(latencies_ms):.2f} ms, {statistics.quantiles(latencies_ms, n=100)[-1]:.2f} ms"
