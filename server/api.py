"""Gathers all routes into one FastAPI application.

The server's own process has one for the schema and the routes outside `Dispatch`, and each child
has one to answer with.
"""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from server.problems import report_problems
from server.routes import dashboard, jobs, lookups, operations, schedules, studies
from server.service import Service


def create_api(service: Service, lifespan: Any = None) -> FastAPI:
    api = FastAPI(
        title="Tilewright",
        summary="Tunes tensor kernels, and serves the best schedules.",
        version=version("tilewright"),
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # these two pages would load scripts from other hosts
        redoc_url=None,
    )
    for resource in (lookups, jobs, schedules, studies, operations):
        resource.add_routes(api, service)
    dashboard.add_routes(api)
    report_problems(api)
    return api
