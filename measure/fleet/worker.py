"""A worker: one CPU or one GPU, which stays in the cluster through the scheduler's restarts."""

import asyncio
import logging
import os
import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from distributed import Worker

from codegen.cuda.compiler import import_nvrtc
from measure.addresses import is_loopback
from measure.child import Child, ChildDiedError, RequestFailedError
from measure.fleet.joining import METADATA, NO_WEB_PAGES, Cluster, configure_dask, versions
from measure.fleet.station import Station
from tensor_ir.errors import NoWorkerError, TuningError
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.host_gpu import host_gpu
from tilewright_runtime.gpu.device import import_cupy

logger = logging.getLogger("tilewright")

_RETRY_S, _REST_S = 2.0, 10.0


def dask_worker(cluster: Cluster, station: Station, name: str) -> Any:
    """To be awaited. It has no nanny, which would cut OpenMP down to one thread."""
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
    """Until the process ends. Only the first attempt to join may fail."""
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


def run_cpu_worker(cluster: Cluster) -> None:
    run_worker(cluster, Station(host_target()))


class GpuWorkerService:
    def work(self, cluster: Cluster) -> None:
        logging.basicConfig(format="%(message)s")
        logger.setLevel(logging.INFO)
        run_worker(cluster, Station(host_gpu()))


def run_gpu_workers(cluster: Cluster) -> None:
    """One process for each visible GPU, which sees only that one. If one ends, all do."""
    host_gpu()
    import_nvrtc()
    cluster.connect().close()
    count, chosen = (
        import_cupy().cuda.runtime.getDeviceCount(),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    devices = chosen.split(",")[:count] if chosen else map(str, range(count))
    service = f"{__name__}:GpuWorkerService"
    children = [
        Child(service, {"CUDA_VISIBLE_DEVICES": device}, is_quiet=False) for device in devices
    ]
    try:
        for child in children:
            child.send("work", cluster)
        ended = wait([child.connection for child in children])
        next(child for child in children if child.connection in ended).receive(0)
    except (ChildDiedError, RequestFailedError) as error:
        raise TuningError(f"a GPU's worker ended: {error}") from None
    finally:
        for child in children:
            child.stop()
