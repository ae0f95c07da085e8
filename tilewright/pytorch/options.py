"""The `options` of `torch.compile`, and where kernels come from."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from db.connection import Database
from db.results import Results
from tensor_ir.entries import Entry, merged
from tensor_ir.errors import InputError, ServerError
from tensor_ir.fields import flag, record, whole_number
from tensor_ir.targets.base import BaseTarget
from tensor_ir.workload import Workload
from tilewright.api import lookup
from tilewright.client import Client
from tilewright.storage import Location, database_location
from tuner.batch import Batch
from tuner.budget import DEFAULT_SECONDS, Budget
from tuner.kernels import Kernel
from tuner.local_site import LocalSite
from tuner.tuning import require_tuning_hardware

logger = logging.getLogger("tilewright")


@dataclass
class Options:
    """Options are the checked `options` of one `torch.compile`, which all its graphs share."""

    seconds: float | None = None  # what is left of the whole model's tuning budget
    db: Location | None = None
    server: str | None = None
    token: str | None = None
    tune_on_miss: bool = False
    threads: int | None = None
    max_shapes: int = 8
    report: bool = False

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        options = Options(
            **record("options", given or {}, [], [f.name for f in fields(Options)], InputError)
        )
        options.seconds = None if options.seconds is None else Budget.parse(options.seconds).seconds
        whole_number("max_shapes", options.max_shapes, error=InputError)
        flag("report", options.report, InputError)
        if flag("tune_on_miss", options.tune_on_miss, InputError) and not options.server:
            raise InputError(
                "tune_on_miss queues a job, so it needs a server; to tune here, give seconds"
            )
        if options.server and options.db:
            raise InputError("server and db exclude each other: the server has its own database")
        return options

    def look_up(self, workloads: Sequence[Workload], target: BaseTarget) -> list[Kernel]:
        """Gives a kernel for each workload, from the server if there is one.

        If the server is away, the model still runs, with what this machine can look up.
        """
        found: Sequence[object] = [None] * len(workloads)
        if self.server and workloads:
            try:
                with Client(self.server, self.token) as client:
                    found = client.lookups(workloads, target=target)
            except ServerError as error:
                logger.warning("Kernels are looked up on this machine instead: %s", error)
        pairs = zip(found, workloads, strict=True)
        return [
            k if isinstance(k, Kernel) else lookup(w, target=target, db=self.db) for k, w in pairs
        ]

    def tune(self, entries: Sequence[Entry], target: BaseTarget) -> bool:
        """Tunes the workloads with what is left of the budget, and says whether there was any."""
        if not (entries and self.seconds and self.seconds > 0):
            return False
        started, budget = time.monotonic(), Budget(self.seconds)
        if self.server:
            with Client(self.server, self.token) as client:
                job = client.submit(merged(entries), self.seconds, target=target)
                if job["waiting_for"]:
                    logger.warning("Tuning waits for %s.", job["waiting_for"])
                client.wait(job)
        else:
            require_tuning_hardware(target)
            with Database(database_location(self.db)) as database:
                new_measurer = partial(LocalSite().measurer, hardware=target)
                batch = Batch(
                    merged(entries), target, Results(database), new_measurer, _Unwatched()
                )
                if batch.run(budget, started) == "interrupted":
                    raise KeyboardInterrupt
        self.seconds -= time.monotonic() - started
        return True

    def queue(self, misses: Sequence[Entry], target: BaseTarget) -> None:
        """Queues one job for the workloads that are not tuned, if `tune_on_miss` asks for that."""
        if self.server and self.tune_on_miss and (distinct := merged(misses)):
            with suppress(ServerError), Client(self.server, self.token) as client:
                client.submit(distinct, DEFAULT_SECONDS * len(distinct), target=target)


class _Unwatched:
    """Stands in for the watcher of a batch. It shows nothing, and never stops the batch."""

    def progress(self, position: int, progress: object) -> None: ...
    def result(self, position: int, result: object) -> None: ...
    def must_stop(self) -> bool:
        return False
