"""The service, put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext
from importlib.metadata import version

from fastapi import FastAPI

from db.connection import Database
from db.tokens import Tokens
from server.access import Gate
from server.metrics import Timing
from server.problems import report_problems
from server.routes import dashboard, jobs, lookups, operations, schedules, studies
from server.schema import completed
from server.service import Service
from server.settings import Settings
from tuner.jobs.process import job_runner


def create_app(database: Database, settings: Settings) -> FastAPI:
    service = Service(database, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        runner = None if database.is_frozen else settings.runner
        with closing(service), job_runner(database.location, runner) if runner else nullcontext():
            yield

    app = FastAPI(
        title="Tilewright",
        summary="Tunes tensor kernels, and serves the best schedules.",
        version=version("tilewright"),
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # these two pages would load scripts from other hosts
        redoc_url=None,
    )
    for resource in (lookups, jobs, schedules, studies, operations):
        resource.add_routes(app, service)
    dashboard.add_routes(app)
    report_problems(app)
    app.add_middleware(Gate, settings, Tokens(database))
    app.add_middleware(Timing, service.metrics)
    completed(app.openapi())  # which FastAPI keeps
    return app
