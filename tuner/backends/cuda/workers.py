"""Starts one worker of a fleet for each GPU of this machine."""

import logging
import os
from multiprocessing.connection import wait

from measure.child import Child, ChildDiedError, RequestFailedError
from measure.fleet.joining import Cluster
from measure.fleet.station import Station
from measure.fleet.worker import logger, run_worker
from measure.gpu.measurer import GpuMeasurer
from tensor_ir.errors import TuningError
from tensor_ir.targets.host_gpu import host_gpu
from tilewright_runtime.gpu.device import import_cupy


class GpuWorkerService:
    """What each child process runs: a worker for the one GPU that it sees."""

    def work(self, cluster: Cluster) -> None:
        logging.basicConfig(format="%(message)s")
        logger.setLevel(logging.INFO)
        run_worker(cluster, Station(host_gpu(), GpuMeasurer))


def run_gpu_workers(cluster: Cluster) -> None:
    """Runs one process for each visible GPU, which sees only that one. If one ends, all do."""
    cluster.connect().close()
    count = import_cupy().cuda.runtime.getDeviceCount()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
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
