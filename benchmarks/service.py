"""Exact lookups from one server process with a large store, on loopback.

python -m benchmarks.service [--db URL]

The store is synthetic: products and convolutions of distinct sizes, with made-up latencies. Each
request is for a random one, so no cache helps. The client shares the machine with the server.
"""

import argparse
import itertools
import json
import random
import select
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.connection import Database
from db.pruning import count_rows
from db.rows import insert_new, task_rows
from search_space.task import Task
from tuner.spaces import space_for

_TARGET, _TRIALS_EACH, _BULK, _CONNECTIONS = "cpu:avx2", 10, 500, 8


def _workload(number: int) -> dict[str, Any]:
    a, b, c = (16 + 8 * (number // 50**power % 50) for power in range(3))
    if number % 7:
        return {"op": "matmul", "m": a, "n": b, "k": c}
    return {"op": "conv2d", "c": a, "k": b, "h": c, "w": 28, "r": 3, "s": 3, "pad": 1}


def fill(database: Database, numbers: range) -> None:
    schedules = {}
    for first in numbers[::1000]:
        rows: dict[sa.Table, list[dict[str, Any]]] = {}
        for number in range(first, min(first + 1000, numbers.stop)):
            task = Task.parse(_workload(number), _TARGET)
            if (family := task.workload.family_key) not in schedules:
                schedules[family] = (
                    space_for(task.workload.program, task.target).seeds()[0].to_json()
                )
            shared = {"task_key": task.key, "generator_version": GENERATOR_VERSION}
            shared |= {"schedule": schedules[family], "latency_s": 1e-3}
            for table, row in (
                *task_rows(task).items(),
                (tables.best_schedules, shared | {"measured_at": number}),
            ):
                rows.setdefault(table, []).append(row)
            trial = shared | {"status": "ok", "code_key": "", "detail": "", "created_at": 0}
            rows.setdefault(tables.trials, []).extend(
                trial | {"schedule_key": str(n)} for n in range(_TRIALS_EACH)
            )
        with database.writing() as connection:
            for table, values in rows.items():
                insert_new(connection, table, values)


class _Connection:
    """Bare HTTP, since a full client would take more time than the server."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self._replies = self.socket.makefile("rb")

    def send(self, path: str, body: dict[str, Any]) -> None:
        text = json.dumps(body | {"target": _TARGET})
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self.socket.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())

    def receive(self) -> bytes:
        status, *lines = itertools.takewhile(bytes.strip, iter(self._replies.readline, b""))
        body = self._replies.read(
            next(int(x[15:]) for x in lines if x.startswith(b"content-length"))
        )
        assert b" 200 " in status, body
        return body

    def timed(self, path: str, body: dict[str, Any]) -> tuple[float, bytes]:
        start = time.perf_counter()
        self.send(path, body)
        answer = self.receive()
        return time.perf_counter() - start, answer


@contextmanager
def _server(location: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "tilewright", "serve", "--port", "0", "--db", location]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            port = int(process.stderr.readline().rsplit(":", 1)[1])
            time.sleep(4)  # until its job runner has loaded
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def _exact(size: int) -> dict[str, Any]:
    return {"workload": _workload(random.randrange(size)), "match": "exact"}


def _latencies_ms(port: int, size: int, count: int) -> list[float]:
    connection = _Connection(port)
    return [1e3 * connection.timed("/v1/lookup", _exact(size))[0] for _ in range(count)]


def _percentiles(latencies_ms: list[float]) -> str:
    return f"{statistics.median(latencies_ms):.2f} ms, {statistics.quantiles(latencies_ms, n=100)[-1]:.2f} ms"


def _rate(port: int, size: int, seconds: float) -> float:
    connections = {c.socket: c for c in (_Connection(port) for _ in range(_CONNECTIONS))}
    ready, answered, end = list(connections), 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        for one in ready:
            connections[one].send("/v1/lookup", _exact(size))
        ready = select.select(connections, [], [])[0]
        answered += sum(bool(connections[one].receive()) for one in ready)
    return answered / seconds


def _beside_predictions(port: int, size: int) -> Iterator[str]:
    done, missed_s = threading.Event(), []

    def miss() -> None:
        connection = _Connection(port)
        for m in itertools.takewhile(lambda _: not done.is_set(), itertools.count(101, 2)):
            body = {"workload": {"op": "matmul", "m": m, "n": 99, "k": 99}}
            missed_s.append(connection.timed("/v1/lookup", body)[0])

    (thread := threading.Thread(target=miss)).start()
    while len(missed_s) < 2:
        time.sleep(0.1)
    figures = _percentiles(_latencies_ms(port, size, 3000))
    yield f"the same while another client's misses are predicted | {figures}"
    done.set()
    thread.join()
    yield f"one of those misses, median | {1e3 * statistics.median(missed_s[1:]):.0f} ms"


def measure(large: str, small: str, size: int) -> Iterator[str]:
    with _server(large) as (port, server), _server(small) as (small_port, _):
        rounds = [
            (_latencies_ms(port, size, 500), _latencies_ms(small_port, size // 10, 500))
            for _ in range(10)
        ]
        ratio = statistics.median(statistics.median(a) / statistics.median(b) for a, b in rounds)
        yield f"its time over that with a tenth of the store, in alternating rounds | {ratio:.2f}"
        figures = _percentiles([one for own, _ in rounds for one in own])
        yield f"an exact lookup from one client, median and p99 | {figures}"
        yield from _beside_predictions(port, size)
        rates, memory = [], []
        for _ in range(6):
            rates.append(_rate(port, size, 5))
            memory.append(server.memory_info().rss / 1e6)
        yield (
            f"a second, over {_CONNECTIONS} connections, median of "
            f"six 5 s | {statistics.median(rates):,.0f}"
        )
        yield f"the server's memory after the first and the last | {memory[0]:.0f} MB, {memory[-1]:.0f} MB"
        bulks = []
        for _ in range(5):
            workloads = [_workload(n) for n in random.sample(range(size), _BULK)]
            seconds, answer = _Connection(port).timed("/v1/lookups", {"workloads": workloads})
            assert all(result["match"] == "exact" for result in json.loads(answer)["results"])
            bulks.append(seconds)
        yield f"{_BULK} stored workloads in one request, median of five | {statistics.median(bulks):.2f} s"
        family = [server, *server.children(recursive=True)]
        total_bytes = sum(process.memory_full_info().pss for process in family)
        yield f"with its job runner and predictor, shared pages counted once | {total_bytes / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument(
        "--db", nargs=2, metavar=("LARGE", "SMALL"), help="empty ones, or those of an earlier run"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        locations = options.db or [f"{folder}/large.db", f"{folder}/small.db"]
        for location, size in zip(
            locations, (options.schedules, options.schedules // 10), strict=True
        ):
            with Database(location) as database:
                fill(database, range(count_rows(database)["schedules"], size))
        print("| what | measured |\n|---|---|")
        for row in measure(locations[0], locations[1], options.schedules):
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
