"""Runs a cluster's scheduler, which workers and tuners connect to."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from distributed import Scheduler

from measure.fleet.joining import METADATA, NO_WEB_PAGES, Cluster, configure_dask, versions
from tensor_ir.errors import TuningError


def run_scheduler(cluster: Cluster, started: Callable[[Cluster], object]) -> None:
    """Serves until the process ends. `started` is given the cluster with the port that it got."""

    async def serve() -> None:
        scheduler = Scheduler(
            host=cluster.host, port=cluster.port, protocol=cluster.protocol,
            security=cluster.security(), dashboard=False, dashboard_address=NO_WEB_PAGES,
        )  # fmt: skip
        try:
            await scheduler
        except (OSError, RuntimeError) as error:
            raise TuningError(
                f"cannot listen on {cluster.address}: {error.__cause__ or error}"
            ) from None
        scheduler.set_metadata([METADATA], versions())
        started(replace(cluster, port=scheduler.port))
        await scheduler.finished()

    configure_dask()
    asyncio.run(serve())
