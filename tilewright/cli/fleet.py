"""What `cluster` and `worker` do."""

import logging
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from measure.fleet.certificates import make_certificates
from measure.fleet.joining import Cluster
from measure.fleet.scheduler import run_scheduler
from measure.fleet.worker import logger
from tensor_ir.errors import InputError
from tensor_ir.fields import choice
from tuner.backends import BACKENDS


def cluster(host: str, port: int, certificates: Path | None) -> None:
    def announce(started: Cluster) -> None:
        reachable = (
            replace(started, host=socket.getfqdn()) if host in ("0.0.0.0", "::") else started
        )
        print(f"Workers and servers can join at {reachable.address}", file=sys.stderr, flush=True)

    wanted = Cluster(host, port, certificates)
    if certificates and make_certificates(certificates):
        print(
            f"Made certificates in {certificates}. Copy the folder to each member, and keep it secret.",
            file=sys.stderr,
        )
    with suppress(KeyboardInterrupt):
        run_scheduler(wanted, announce)


def worker(address: str, device: str, certificates: Path | None) -> None:
    backend = BACKENDS[choice("device", device, BACKENDS, InputError)]
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    with suppress(KeyboardInterrupt):
        backend.run_workers(Cluster.parse(address, certificates))
