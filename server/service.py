"""What all routes share."""

import functools
import json
from typing import Any

from db.catalog import Catalog
from db.connection import Database
from db.jobs import Job, JobOrder, JobQueue
from db.workers import live_workers
from search_space.errors import TargetError
from search_space.gpu.host import host_gpu
from search_space.host import host_target
from search_space.matching import ANY_GPU, Wanted, first_served, resolve_among
from search_space.task import AnyTarget
from server.metrics import Metrics
from server.pool import Pool
from server.settings import Settings

_MAX_PREDICTORS = 4


@functools.cache
def _own_gpu() -> AnyTarget | None:
    try:
        return host_gpu()
    except TargetError:
        return None


class Service:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self.settings = database, settings
        self.catalog, self.queue = Catalog(database), JobQueue(database)
        self.metrics = Metrics(database)
        self.predictors = Pool(
            database.location, min(max(host_target().cores // 4, 1), _MAX_PREDICTORS)
        )
        self.clerk = Pool(database.location, 1)  # one, since it keeps the state of open studies
        self._targets: dict[tuple[str, int | None], AnyTarget] = {}

    def close(self) -> None:
        self.predictors.close()
        self.clerk.close()
        self.catalog.close()

    def hardware(self) -> list[AnyTarget]:
        return [worker.target for worker in live_workers(self.database)]

    def known_target(
        self, description: str | dict[str, Any], threads: int | None
    ) -> AnyTarget | None:
        """One that `wanted` has given before. Unlike that, this never waits."""
        return self._targets.get((json.dumps(description), threads))

    def wanted(self, description: str | dict[str, Any], threads: int | None) -> Wanted:
        """`cuda` is the server's GPU, or else any worker's."""
        if description == ANY_GPU and _own_gpu() is None:
            if threads is not None:
                raise TargetError("threads is for CPU targets; leave it out for cuda")
            return first_served(ANY_GPU, self.hardware()) or ANY_GPU
        if len(self._targets) > 1000:
            self._targets.clear()
        target = resolve_among(description, threads, self.catalog.targets)
        self._targets[json.dumps(description), threads] = target
        return target

    def target(self, description: str | dict[str, Any], threads: int | None) -> AnyTarget:
        wanted = self.wanted(description, threads)
        if not isinstance(wanted, str):
            return wanted
        if stored := first_served(ANY_GPU, self.catalog.targets()):
            return stored
        raise TargetError("neither the server nor a worker has a GPU; name one, such as cuda:h100")

    def submit(self, order: JobOrder, receipt: str | None = None) -> Job:
        return self.queue.submit(order, receipt, self.settings.max_queued)
