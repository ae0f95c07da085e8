"""The `options` of `torch.compile`, and where kernels come from."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from tensor_ir.entries import Entry, merged
from tensor_ir.errors import InputError, ServerError
from tensor_ir.fields import flag, record, whole_number
from tensor_ir.targets.base import BaseTarget
from tensor_ir.workload import Workload
from tilewright.api import lookup
from tilewright.client import Client
from tilewright.sources import Source
from tilewright.storage import Location
from tuner.budget import DEFAULT_SECONDS, Budget
from tuner.kernels import Kernel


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
        """Gives a kernel for each workload, from the server if there is one."""
        pairs = zip(self._source.served(workloads, target), workloads, strict=True)
        return [kernel or lookup(workload, target=target, db=self.db) for kernel, workload in pairs]

    def tune(self, entries: Sequence[Entry], target: BaseTarget) -> bool:
        """Tunes the workloads with what is left of the budget, and says whether there was any."""
        if not (entries and self.seconds and self.seconds > 0):
            return False
        started = time.monotonic()
        self._source.tune(merged(entries), self.seconds, target)
        self.seconds -= time.monotonic() - started
        return True

    @property
    def _source(self) -> Source:
        return Source(self.db, self.server, self.token)

    def queue(self, misses: Sequence[Entry], target: BaseTarget) -> None:
        """Queues one job for the workloads that are not tuned, if `tune_on_miss` asks for that."""
        if self.server and self.tune_on_miss and (distinct := merged(misses)):
            with suppress(ServerError), Client(self.server, self.token) as client:
                client.submit(distinct, DEFAULT_SECONDS * len(distinct), target=target)
