"""How and where `tune` and `batch` are asked to run."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from measure.measuring import Measuring
from tensor_ir.errors import InputError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.matching import (
    Wanted,
    any_of_kind,
    first_served,
    is_absent_kind,
    resolve_among,
    served_as,
    waiting_for,
)
from tensor_ir.task import Task
from tilewright.cli import inputs
from tilewright.cli.options import STARTED
from tuner.budget import Budget, check_seed

INTERRUPTED = 130  # the exit status, as a shell reports Ctrl-C


class Place(NamedTuple):
    target: BaseTarget
    new_measurer: Callable[[Task], Measuring]
    started: float  # of the budget


def refuse_both(server: str | None, **others: object) -> None:
    for name, value in others.items():
        if server is not None and value is not None:
            raise InputError(f"--server and --{name} exclude each other: the server has its own")


@dataclass(frozen=True)
class Request:
    budget: Budget
    target: str
    threads: int | None
    seed: int
    db: str | None
    server: str | None
    priority: int
    cluster: str | None
    certificates: Path | None

    @staticmethod
    def parse(seconds: float | None, trials: int | None, *others: Any) -> "Request":
        request = Request(Budget.parse(seconds, trials), *others)
        check_seed(request.seed)
        refuse_both(request.server, db=request.db, cluster=request.cluster)
        return request

    def job_options(self) -> dict[str, Any]:
        where = {"target": inputs.target_description(self.target), "threads": self.threads}
        return vars(self.budget) | where | {"seed": self.seed, "priority": self.priority}

    @contextmanager
    def place(self) -> Iterator[Place]:
        """On a cluster, it waits for a worker with the hardware, and says so."""
        if self.cluster is None:
            from tuner.local_site import LocalSite
            from tuner.tuning import require_tuning_hardware

            target = inputs.read_target(self.target, self.threads, self.db)
            require_tuning_hardware(target)
            yield Place(target, partial(LocalSite().measurer, hardware=target), STARTED)
            return
        from measure.fleet.joining import Cluster
        from measure.fleet.site import Fleet
        from tuner.jobs.runner import by_size

        with Fleet(Cluster.parse(self.cluster, self.certificates)) as fleet:
            fleet.connect()
            wanted, said = self._wanted(by_size(fleet.workers())), None
            while not (served := first_served(wanted, present := by_size(fleet.workers()))):
                if said != (said := waiting_for(wanted, present)):
                    print(f"Waiting for {said}.", file=sys.stderr, flush=True)
                time.sleep(0.3)
            hardware = next(one for one in present if served_as(served, one))
            yield Place(
                served,
                partial(fleet.measurer, hardware=hardware),
                time.monotonic() if said else STARTED,
            )

    def _wanted(self, present: list[BaseTarget]) -> Wanted:
        if is_absent_kind(self.target):
            return any_of_kind(self.target, self.threads)
        return resolve_among(inputs.target_description(self.target), self.threads, lambda: present)
