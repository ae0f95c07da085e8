"""Puts the service together: its routes, its middleware and its job runner."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext

from fastapi import FastAPI

from db.connection import Database
from db.tokens import Tokens
from server.access import Gate
from server.api import create_api
from server.dispatch import Dispatch, Lanes
from server.metrics import Timing
from server.schema import completed
from server.service import Service
from server.settings import Settings
from tuner.jobs.process import job_runner


def create_app(database: Database, settings: Settings) -> FastAPI:
    """Gives the ASGI application. A request passes `Timing`, then `Gate`, then `Dispatch`."""
    service, lanes = Service(database, settings), Lanes(database, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        runner = None if database.is_frozen else settings.runner
        running = job_runner(database.location, runner) if runner else nullcontext()
        with closing(service), running, closing(lanes):
            if settings.starts_ready:
                await lanes.exact.fill()
            yield

    app = create_api(service, lifespan)
    app.add_middleware(Dispatch, lanes, service.metrics)
    app.add_middleware(Gate, settings, Tokens(database))
    app.add_middleware(Timing, service.metrics)
    completed(app.openapi())  # which FastAPI keeps
    return app
