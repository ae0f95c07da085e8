"""Holds what all routes share: the stores, the settings, and the resolving of targets."""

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
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import KINDS
from tensor_ir.targets.matching import (
    Wanted,
    any_of_kind,
    first_served,
    is_absent_kind,
    resolve_among,
    served_as,
)
from tilewright_runtime.caching import cached_property

if TYPE_CHECKING:
    from server.slow_work import SlowWork


_CACHED_TARGETS = 1000
# Looking for a device that is not there takes long, and the answer does not change.
_is_absent_kind = functools.cache(is_absent_kind)


class Service:
    """The state behind the routes. Each process has its own."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self.settings = database, settings
        self.catalog, self.queue = Catalog(database), JobQueue(database)
        self.metrics = Metrics(database)
        self.grades: list[str] = []  # of the lookups in the current request, for the metrics
        self._targets: dict[tuple[str, int | None], BaseTarget] = {}

    @cached_property
    def work(self) -> "SlowWork":
        """Loads the slow work on first use, so only the children import the search."""
        from server.slow_work import SlowWork

        return SlowWork(self.database)

    def close(self) -> None:
        self.catalog.close()

    def hardware(self) -> list[BaseTarget]:
        """Gives the hardware of each present worker."""
        return [worker.target for worker in live_workers(self.database)]

    def wanted(self, description: str | dict[str, Any], threads: int | None) -> Wanted:
        """Resolves a request's target. `cuda` is the server's own GPU, or else any worker's."""
        if isinstance(description, str) and description in KINDS and _is_absent_kind(description):
            wanted = any_of_kind(description, threads)
            return first_served(wanted, self.hardware()) or wanted
        if len(self._targets) > _CACHED_TARGETS:
            self._targets.clear()
        target = resolve_among(description, threads, self.catalog.targets)
        self._targets[json.dumps(description), threads] = target
        return target

    def target(self, description: str | dict[str, Any], threads: int | None) -> BaseTarget:
        """Resolves a lookup's target, which unlike a job's must be definite hardware.

        A kind of hardware that neither the server nor a worker has stands for a stored target of
        that kind.
        """
        known = self._targets.get((json.dumps(description), threads))
        wanted = known or self.wanted(description, threads)
        if not isinstance(wanted, str):
            return wanted
        if stored := first_served(wanted, self.catalog.targets()):
            return stored
        kind = KINDS[wanted]
        raise TargetError(
            f"neither the server nor a worker has any {kind.noun}; name one, such as "
            f"{next(iter(kind.presets))}"
        )

    def require_enough_memory(self, entries: Sequence[Entry], target: Wanted) -> None:
        """Refuses a job's only workload at once if this machine would tune it and lacks the memory.

        In a job of several workloads, such a one fails later and the others go on.
        """
        runner = self.settings.runner
        if len(entries) == 1 and runner and not runner.cluster and served_as(target, host_target()):
            require_memory(entries[0].workload.program)

    def submit(self, order: JobOrder, receipt: str | None = None) -> Job:
        return self.queue.submit(order, receipt, self.settings.max_queued)
