"""Runs a worker: one CPU or GPU, which stays in the cluster through the scheduler's restarts."""

import asyncio
import logging
import os
import socket
import time
from contextlib import suppress
from typing import Any

from distributed import Worker

from measure.addresses import is_loopback
from measure.fleet.joining import METADATA, NO_WEB_PAGES, Cluster, configure_dask, versions
from measure.fleet.station import Station
from tensor_ir.errors import NoWorkerError

logger = logging.getLogger("tilewright")

_RETRY_S, _REST_S = 2.0, 10.0


def dask_worker(cluster: Cluster, station: Station, name: str) -> Any:
    """Gives a Dask worker for the station, which starts when it is awaited.

    It has no nanny process, as that would cut OpenMP down to one thread.
    """
    configure_dask()
    description = {"hardware": station.hardware.to_json(), "versions": versions()}
    worker = Worker(
        cluster.address, name=name, nthreads=1, memory_limit=0, death_timeout=30,
        host=cluster.host if is_loopback(cluster.host) else None, protocol=cluster.protocol,
        security=cluster.security(), dashboard=False, dashboard_address=NO_WEB_PAGES,
        startup_information={METADATA: lambda _: description},
    )  # fmt: skip
    worker.extensions["station"] = station
    return worker


def run_worker(cluster: Cluster, station: Station) -> None:
    """Serves the cluster until the process ends.

    It raises if the first attempt to join fails. After that, it waits for a cluster that it has
    lost.
    """
    name = f"{socket.gethostname()}/{station.hardware.kind}/{os.getpid()}"

    async def serve() -> None:
        async with dask_worker(cluster, station, name) as worker:
            logger.info("%s joined %s with %s", name, cluster.address, station.hardware)
            ended = asyncio.ensure_future(worker.finished())
            while not (await asyncio.wait([ended], timeout=_REST_S))[0]:
                station.rest()

    cluster.connect().close()
    while True:
        with suppress(OSError, RuntimeError):
            asyncio.run(serve())
        logger.info("%s lost the cluster, and waits for it", name)
        while True:
            time.sleep(_RETRY_S)
            with suppress(NoWorkerError):
                cluster.connect().close()
                break
