"""Exact lookups from one client, while another sends the worst requests that the limits allow.

python -m benchmarks.worst_requests [KIND ...] [--seconds 10]

The other client keeps several connections busy with one kind of request at a time. Unless its row
says otherwise, it has the same address and no token, so the server cannot tell the two apart. All
share the machine's cores.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from typing import Any, NamedTuple

from benchmarks.serving import (
    TARGET,
    Connection,
    exact_lookup,
    fill,
    percentiles,
    post,
    running_server,
    stored_workload,
)
from benchmarks.worst_workloads import WORST, chain
from db.connection import Database
from server.settings import MAX_BODY_BYTES, MAX_UPLOAD_BYTES
from tensor_ir import limits

_STORED = 2000
_PAUSE_S = 0.002  # between the measured lookups, so that they meet every phase of the other's work
_MOST_WORKLOADS = 1000  # in one request
_MOST_VALUES = 1_000_000  # of one parameter of a study


class Load(NamedTuple):
    """One kind of bad neighbour."""

    requests: Callable[[], Sequence[bytes]]
    connections: int = 4
    patience_s: float | None = None  # after which it hangs up and sends the next one
    address: str = "127.0.0.1"  # that it connects from


def _json(path: str, body: dict[str, Any]) -> bytes:
    return post(path, json.dumps(body).encode())


def _lookups(workloads: Sequence[dict[str, Any]], **options: str) -> list[bytes]:
    return [_json("/v1/lookup", {"workload": w, "target": TARGET} | options) for w in workloads]


def _exact_lookups() -> list[bytes]:
    return _lookups([stored_workload(number) for number in range(_STORED)])


def _full_body() -> list[dict[str, Any]]:
    """As many of the worst workloads as one request may hold."""
    chosen, room = list[dict[str, Any]](), MAX_BODY_BYTES - 1000
    for workload in itertools.islice(itertools.cycle(WORST.values()), _MOST_WORKLOADS):
        if (room := room - len(json.dumps(workload)) - 2) > 0:
            chosen.append(workload)
    return chosen


def _aliases() -> bytes:
    levels = [f"- &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(20)]
    return "\n".join(["- &a0 [1]", *levels]).encode()


def _table() -> bytes:
    rows = (f"matmul,{number + 1},64,64\n" for number in itertools.count())
    text = "op,m,n,k\n" + "".join(itertools.islice(rows, MAX_BODY_BYTES // 22))
    return text.encode()


LOADS = {
    "nothing": Load(list, connections=0),
    "the worst workloads, predicted": Load(lambda: _lookups(list(WORST.values()))),
    "the same, exported": Load(lambda: _lookups(list(WORST.values()), format="c")),
    "the same, hanging up": Load(lambda: _lookups(list(WORST.values())), patience_s=0.1),
    "short lookups that are slow to parse": Load(
        lambda: _lookups([chain("@[i]+1", n) for n in range(200, limits.STAGES)], match="exact")
    ),
    "exact lookups on 64 connections": Load(_exact_lookups, connections=64),
    "the same, from another address": Load(_exact_lookups, connections=64, address="127.0.0.2"),
    "bulk lookups of 8 MiB": Load(lambda: [_json("/v1/lookups", {"workloads": _full_body()})]),
    "JSON of 8 MiB, nested": Load(lambda: [post("/v1/lookup", b"[" * MAX_BODY_BYTES)]),
    "uploads of 256 MiB": Load(
        lambda: [post("/v1/workloads?name=a.onnx", b"\x08\x01" * (MAX_UPLOAD_BYTES // 2))]
    ),
    "YAML aliases and tables of 8 MiB": Load(
        lambda: [
            post("/v1/workloads?name=a.yaml", _aliases()),
            post("/v1/workloads?name=a.csv", _table()),
        ]
    ),
    "studies of a million values": Load(
        lambda: [
            _json(
                "/v1/studies",
                {"key": "k", "device": "d", "configs": {"a": list(range(_MOST_VALUES))}},
            )
        ]
    ),
    # It comes last, since the server goes on tuning what was queued.
    "jobs of 8 MiB, which are then tuned": Load(
        lambda: [
            _json("/v1/jobs", {"workloads": workloads, "seconds": 600})
            for workloads in ([stored_workload(n) for n in range(_MOST_WORKLOADS)], _full_body())
        ]
    ),
}


def _press(kind: str, port: int, orders: Pipe) -> None:
    """The other client's process. It counts the statuses that it gets until it is told to stop."""
    load, statuses = LOADS[kind], Counter[object]()
    requests = itertools.cycle(load.requests())

    def keep_asking() -> None:
        while True:
            connection = Connection(port, load.address)
            connection.socket.settimeout(load.patience_s)
            with suppress(OSError, ValueError):
                while True:
                    connection.socket.sendall(next(requests))
                    statuses[connection.reply()[0]] += 1
            statuses["hung up"] += 1
            connection.close()

    for _ in range(load.connections):
        threading.Thread(target=keep_asking, daemon=True).start()
    orders.send("started")
    orders.recv()
    orders.send(dict(statuses))
    os._exit(0)  # its threads wait for replies


def measure(port: int, kinds: Sequence[str], seconds: float) -> Iterator[str]:
    for kind in kinds:
        ours, theirs = multiprocessing.Pipe()
        other = multiprocessing.Process(target=_press, args=(kind, port, theirs))
        other.start()
        ours.recv()
        connection, latencies_ms, end = Connection(port), [], time.monotonic() + seconds
        while time.monotonic() < end:
            latencies_ms.append(1e3 * connection.timed("/v1/lookup", exact_lookup(_STORED))[0])
            time.sleep(_PAUSE_S)
        ours.send("stop")
        statuses = ", ".join(f"{count} x {status}" for status, count in ours.recv().items())
        other.join()
        yield f"{kind} | {percentiles(latencies_ms)} | {len(latencies_ms)} | {statuses or 'none'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="a part of a row's name")
    parser.add_argument("--seconds", type=float, default=10, help="for each kind")
    options = parser.parse_args()
    kinds = [kind for kind in LOADS if any(part in kind for part in options.kinds or [""])]
    with tempfile.TemporaryDirectory() as folder:
        with Database(location := f"{folder}/store.db") as database:
            fill(database, range(_STORED))
        print("| the other client sends | median and p99 | lookups | its replies |")
        print("|---|---|---|---|")
        with running_server(location) as (port, _):
            for row in measure(port, kinds, options.seconds):
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
