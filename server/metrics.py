"""Keeps the Prometheus metrics.

Requests are counted for this server alone, while jobs and workers are those of the whole database.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from db.connection import Database
from db.jobs import JobQueue
from db.pruning import count_rows
from db.workers import live_workers
from tensor_ir.errors import DatabaseError
from tuner.backends import BACKENDS

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1, 5)


class Metrics(Collector):
    """The registry of metrics. Those about the database are read from it at each scrape."""

    def __init__(self, database: Database) -> None:
        self._database, self.registry = database, CollectorRegistry()
        self.lookups = Counter("tilewright_lookups", "By grade.", ["match"], registry=self.registry)
        self.requests = Histogram(
            "tilewright_request_seconds", "Until the response starts.", ["route", "status"],
            buckets=_BUCKETS, registry=self.registry,
        )  # fmt: skip
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("tilewright_jobs", "By state.", labels=["state"])
        workers = GaugeMetricFamily("tilewright_workers", "Present now.", labels=["kind"])
        is_up = False
        with suppress(DatabaseError):
            for state, count in JobQueue(self._database).counts().items():
                jobs.add_metric([state.value], count)
            kinds = [worker.target.kind for worker in live_workers(self._database)]
            for kind in BACKENDS:
                workers.add_metric([kind], kinds.count(kind))
            rows, is_up = count_rows(self._database), True
            yield from (jobs, workers)
            for name in ("schedules", "trials"):
                yield GaugeMetricFamily(f"tilewright_stored_{name}", "In the database.", rows[name])
        yield GaugeMetricFamily("tilewright_database_up", "Whether it answers.", is_up)


class Timing:
    """The middleware that records how long each request took until its response started."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._requests = app, metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope.get("route_path") or getattr(scope.get("route"), "path", "other")
                self._requests.labels(route, message["status"]).observe(
                    time.perf_counter() - started
                )
            await send(message)

        await self._app(scope, receive, timed)
