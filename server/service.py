"""What all routes share."""

import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from db.catalog import Catalog
from db.connection import Database
from db.jobs import Job, JobOrder, JobQueue
from db.workers import live_workers
from measure.measurer import require_memory
from server.metrics import Metrics
from server.settings import Settings
from tensor_ir.entries import Entry
from tensor_ir.errors import TargetError
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.targets.matching import ANY_GPU, Wanted, first_served, resolve_among, served_as
from tensor_ir.task import AnyTarget
from tilewright_runtime.caching import cached_property

if TYPE_CHECKING:
    from server.slow_work import SlowWork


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
        self.grades: list[str] = []  # of the lookups in the current request, for the metrics
        self._targets: dict[tuple[str, int | None], AnyTarget] = {}

    @cached_property
    def work(self) -> "SlowWork":
        """Only children use it, so the server's own process never imports the search."""
        from server.slow_work import SlowWork

        return SlowWork(self.database)

    def close(self) -> None:
        self.catalog.close()

    def hardware(self) -> list[AnyTarget]:
        return [worker.target for worker in live_workers(self.database)]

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
        known = self._targets.get((json.dumps(description), threads))
        wanted = known or self.wanted(description, threads)
        if not isinstance(wanted, str):
            return wanted
        if stored := first_served(ANY_GPU, self.catalog.targets()):
            return stored
        raise TargetError("neither the server nor a worker has a GPU; name one, such as cuda:h100")

    def require_room(self, entries: Sequence[Entry], target: Wanted) -> None:
        """Refuses at once what this machine would tune and cannot hold. In a batch, it only fails."""
        runner = self.settings.runner
        if len(entries) == 1 and runner and not runner.cluster and served_as(target, host_target()):
            require_memory(entries[0].workload.program)

    def submit(self, order: JobOrder, receipt: str | None = None) -> Job:
        return self.queue.submit(order, receipt, self.settings.max_queued)
