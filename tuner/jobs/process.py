"""Starts the runner's process, and keeps it alive. Only that process imports the search."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from db.claims import LEASE_S
from db.connection import Database
from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from measure.measuring import Site
from tensor_ir.errors import InputError

logger = logging.getLogger("tilewright")

_FAILURES = (ChildDiedError, ChildTimeoutError, RequestFailedError)
_DATABASE_PATIENCE_S, _CHECK_S, _ANSWER_S = 60.0, 0.5, 300.0
_NICENESS = 5  # so that a server's lookups get a core before its tuning does


class RunnerSettings(NamedTuple):
    """Where a runner measures, and how long it holds a job without renewing its lease."""

    cluster: str | None = None  # without one, this machine measures
    certificates: Path | None = None
    lease_s: float = LEASE_S


class RunnerService:
    """The service that the runner's child process offers to its parent."""

    def start(self, location: str, settings: RunnerSettings) -> None:
        """Starts a runner on the database at `location`, in a thread, and returns."""
        from cost_model.xgboost_import import claim_process
        from tuner.jobs.runner import Runner
        from tuner.local_site import LocalSite

        os.nice(_NICENESS)
        claim_process()
        site: Site = LocalSite()
        if settings.cluster:
            from measure.fleet.joining import Cluster
            from measure.fleet.site import Fleet

            site = Fleet(Cluster.parse(settings.cluster, settings.certificates))
        self._runner = Runner(Database(location, _DATABASE_PATIENCE_S), site, settings.lease_s)
        self._thread = threading.Thread(target=self._runner.run, daemon=True)
        self._thread.start()

    def try_cluster(self, address: str, certificates: Path | None) -> None:
        from measure.fleet.joining import Cluster

        Cluster.parse(address, certificates).connect().close()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def leave(self) -> None:
        self._runner.leave()


def cluster_problem(settings: RunnerSettings) -> str | None:
    """Gives the reason why the cluster cannot be reached just now, or None if it can.

    Settings that can never work raise InputError.
    """
    child = Child(f"{__name__}:RunnerService", {})
    try:
        child.request("try_cluster", settings.cluster, settings.certificates, timeout_s=_ANSWER_S)
    except RequestFailedError as error:
        if error.kind == InputError.__name__:
            raise InputError(error.message) from None
        return error.message
    finally:
        child.stop()
    return None


@contextmanager
def job_runner(location: str, settings: RunnerSettings) -> Iterator[None]:
    """Keeps a runner's process going for the length of the block.

    If the process dies, another starts, and its job is taken up when the lease runs out.
    """
    idle_pools = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
    child, done = Child(f"{__name__}:RunnerService", idle_pools, is_quiet=False), threading.Event()

    def supervise() -> None:
        while not done.is_set():
            try:
                child.request("start", location, settings, timeout_s=_ANSWER_S)
                while not done.wait(_CHECK_S) and child.request("is_alive", timeout_s=_ANSWER_S):
                    pass
                with suppress(*_FAILURES):
                    child.request("leave", timeout_s=5)
            except _FAILURES as error:
                logger.error("The job runner stopped (%s); starting another.", error)
            child.stop()
            done.wait(_CHECK_S)

    thread = threading.Thread(target=supervise, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(10)
