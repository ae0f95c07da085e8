"""Where the schedules of a model's kernels come from: this machine's database, or a server."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from db.connection import Database
from db.results import Results
from tensor_ir.entries import Entry
from tensor_ir.errors import ServerError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.workload import Workload
from tilewright.client import Client
from tilewright.storage import Location, database_location, existing_database
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.batch import Batch, Watcher
from tuner.budget import Budget
from tuner.kernels import Kernel, answer_of
from tuner.local_site import LocalSite
from tuner.models.building import KernelBuilder
from tuner.outcome import Progress
from tuner.tuning import require_tuning_hardware

logger = logging.getLogger("tilewright")


class Unwatched:
    """Stands in for the watcher of a batch. It shows nothing, and never stops the batch."""

    def progress(self, position: int, progress: Progress) -> None: ...
    def result(self, position: int, result: dict[str, Any]) -> None: ...
    def must_stop(self) -> bool:
        return False


class Source(NamedTuple):
    """A database, or else a server with the token for it."""

    db: Location | None
    server: str | None
    token: str | None

    def builder(self, target: BaseTarget, will_tune: bool) -> KernelBuilder:
        """Gives what looks up and compiles a model's kernels. What cannot work fails here, at once."""
        backend_for(target).linker(target)  # it refuses a target whose code cannot run here
        if will_tune and not self.server:
            backend_for(target).require_tunable(target)
            with Database(database_location(self.db)) as database:
                database.require_writable()
        with existing_database(self.db) as found:
            location = database_location(self.db) if found else None
        ask_server = partial(self.answers, target=target) if self.server else None
        return KernelBuilder(target, location, ask_server)

    def answers(self, workloads: Sequence[Workload], target: BaseTarget) -> list[Answer | None]:
        """Gives the server's answer for each workload, or None where this machine must look one up.

        If the server is away, a warning says so, and the model still compiles.
        """
        found: Sequence[object] = [None] * len(workloads)
        if self.server and workloads:
            try:
                with Client(self.server, self.token) as client:
                    found = client.lookups(workloads, target=target)
            except ServerError as error:
                logger.warning("Kernels are looked up on this machine instead: %s", error)
        return [answer_of(kernel) if isinstance(kernel, Kernel) else None for kernel in found]

    def tune(
        self,
        entries: Sequence[Entry],
        seconds: float,
        target: BaseTarget,
        watcher: Watcher | None = None,
    ) -> None:
        """Tunes distinct workloads under one budget. On Ctrl-C, what was found so far stays stored."""
        started = time.monotonic()
        if self.server:
            with Client(self.server, self.token) as client:
                job = client.submit(entries, seconds, target=target)
                if job["waiting_for"]:
                    logger.warning("Tuning waits for %s.", job["waiting_for"])
                client.wait(job)
            return
        require_tuning_hardware(target)
        with Database(database_location(self.db)) as database:
            new_measurer = partial(LocalSite().measurer, hardware=target)
            batch = Batch(entries, target, Results(database), new_measurer, watcher or Unwatched())
            if batch.run(Budget(seconds), started) == "interrupted":
                raise KeyboardInterrupt(
                    "what was tuned so far is stored, and the next compile uses it"
                )
