"""Connects a member to its cluster: finds the scheduler, secures the link and compares versions."""

import functools
import logging
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dask
from distributed import Client
from distributed.client import AllExit
from distributed.security import Security

from codegen import GENERATOR_VERSION
from measure.addresses import is_loopback
from measure.fleet.certificates import mutual_tls
from tensor_ir.errors import InputError, NoWorkerError, shown

DEFAULT_PORT = 8786
NO_WEB_PAGES = "127.0.0.1:0"  # Dask always serves HTTP, and by default on every interface
METADATA = "tilewright"

# An idle Dask process would take 4% of a core from whatever is being timed.
_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "60s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.worker-ttl": "60s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.comm.timeouts.connect": "5s",
}


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Tells whether a log record of asyncio's is worth showing.

    Giving up on a lost worker's answer leaves a waiter behind in Dask. It ends with `AllExit`,
    which is harmless.
    """
    return not (record.exc_info and isinstance(record.exc_info[1], AllExit))


def configure_dask() -> None:
    dask.config.set(_SETTINGS)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # we report what matters ourselves
    logging.getLogger("asyncio").addFilter(_is_a_fault)


@functools.cache
def versions() -> dict[str, str]:
    """Gives the versions that all members must share.

    Members that differ in any of these would generate different code, or misread each other.
    """
    return {
        "Tilewright": version("tilewright"),
        "the code generator": str(GENERATOR_VERSION),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "llvmlite": version("llvmlite"),
        "distributed": version("distributed"),
    }


def require_same_versions(theirs: dict[str, str] | None, where: str) -> None:
    if not theirs:
        raise InputError(f"the scheduler at {where} was not started by `tilewright cluster`")
    for name, ours in versions().items():
        if theirs.get(name) != ours:
            raise InputError(
                f"the cluster at {where} has {name} {theirs.get(name)}, and this machine has {ours}; "
                f"install the same version on both"
            )


@dataclass(frozen=True)
class Cluster:
    """Where a cluster's scheduler listens, with the folder of certificates for reaching it."""

    host: str
    port: int
    certificates: Path | None

    def __post_init__(self) -> None:
        if not (self.certificates or is_loopback(self.host)):
            raise InputError(
                f"a cluster's port runs whatever code it is sent, so {self.host} needs --certificates; "
                f"only loopback does without"
            )

    @staticmethod
    def parse(address: str, certificates: Path | None) -> "Cluster":
        """Reads an address such as `tls://host:8786`, in which the scheme and port are optional."""
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            host, port = parts.hostname, parts.port or DEFAULT_PORT
        except ValueError:
            host = None
        if not host or parts.scheme not in ("", "tcp", "tls"):
            raise InputError(f"a cluster's address is like tls://host:8786, not {shown(address)}")
        if parts.scheme == "tls" and not certificates:
            raise InputError(f"{address} needs --certificates, with a copy of the cluster's folder")
        return Cluster(host, port, certificates)

    @property
    def protocol(self) -> str:
        return "tls" if self.certificates else "tcp"

    @property
    def address(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host  # IPv6 needs the brackets
        return f"{self.protocol}://{host}:{self.port}"

    def security(self) -> Security:
        return mutual_tls(self.certificates) if self.certificates else Security()

    def connect(self) -> Any:
        """Gives a connected Dask client. It raises NoWorkerError if trying again may help."""
        configure_dask()
        try:
            client = Client(self.address, security=self.security(), set_as_default=False)
        except (OSError, RuntimeError) as error:
            cause = error.__cause__ or error
            raise NoWorkerError(
                f"cannot reach a cluster at {self.address} ({cause}); check that `tilewright cluster` "
                f"runs there, with the same certificates"
            ) from None
        try:
            require_same_versions(client.get_metadata(METADATA, None), self.address)
        except BaseException:
            client.close()
            raise
        return client
