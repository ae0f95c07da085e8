"""Presents a cluster as a `Site`: a place where jobs find their workers."""

import logging
import pickle
import threading
import time
from contextlib import AbstractContextManager, suppress
from typing import Any

from measure.fleet.joining import METADATA, Cluster, versions
from measure.fleet.measurer import FleetMeasurer
from measure.fleet.station import at_station
from tensor_ir.errors import TilewrightError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import target_from_json
from tensor_ir.task import Task

logger = logging.getLogger("tilewright")

_FRESH_S = 0.3  # how long a list of workers is used before the scheduler is asked again


class Fleet(AbstractContextManager["Fleet"]):
    """The workers of a cluster.

    While the scheduler is away it has no workers, and it connects again when that returns.
    """

    is_one_machine = False

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._client: Any = None
        self._complaint: type | None = None  # each kind of failure is logged once
        self._lock, self._seen_at = threading.Lock(), -_FRESH_S
        self._hardware: dict[str, BaseTarget] = {}
        self._addresses: dict[str, str] = {}

    def __exit__(self, *_: object) -> None:
        self._disconnect()

    def connect(self) -> Any:
        if self._client is None:
            self._client = self._cluster.connect()
        return self._client

    def workers(self) -> dict[str, BaseTarget]:
        with self._lock:
            if time.monotonic() > self._seen_at + _FRESH_S:
                members = self._members()
                self._addresses = {member["name"]: address for address, member in members.items()}
                self._hardware = {
                    member["name"]: target_from_json(member[METADATA]["hardware"])
                    for member in members.values()
                }
                self._seen_at = time.monotonic()
            return self._hardware

    def measurer(self, task: Task, hardware: BaseTarget) -> FleetMeasurer:
        def equal_workers() -> list[str]:
            return [name for name, own in self.workers().items() if own == hardware]

        return FleetMeasurer(task, equal_workers, self._submit)

    def _members(self) -> dict[str, dict[str, Any]]:
        """Asks the scheduler for the workers that have our versions, keyed by address."""
        try:
            client = self.connect()
            if client.status != "running":
                raise ConnectionError(client.status)
            found = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=10)
        except (TilewrightError, OSError, RuntimeError) as error:
            if self._complaint != (complaint := type(error)):
                self._complaint = complaint
                logger.warning("The cluster at %s is lost (%s).", self._cluster.address, error)
            self._disconnect()
            return {}
        ours, self._complaint = versions(), None
        return {
            address: member
            for address, member in found["workers"].items()
            if member.get(METADATA, {}).get("versions") == ours
        }

    def _submit(self, worker: str, method: str, *arguments: object) -> Any:
        """Calls a method of a worker's station, and gives a future, or None if it has just gone."""
        with self._lock, suppress(KeyError, OSError, RuntimeError):
            if self._client is not None and self._client.status == "running":
                where = [self._addresses[worker]]
                return self._client.submit(
                    at_station, method, pickle.dumps(arguments), workers=where, pure=False
                )
        return None

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(OSError, RuntimeError):
                client.close(timeout=2)
