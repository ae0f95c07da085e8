"""Which database a call uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tuner.backends  # noqa: F401  Stored targets are only readable once their kinds are registered.
from db.catalog import Catalog
from db.connection import Database
from db.engines import database_url, public_name, sqlite_file
from db.results import Results
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.matching import resolve_among
from tilewright.locations import Location as Location
from tilewright.locations import database_location as database_location


def database_name(db: Location | None) -> str:
    """Names the database in a message. Unlike its location, this holds no password."""
    return public_name(database_url(database_location(db)))


@contextmanager
def existing_database(db: Location | None) -> Iterator[Database | None]:
    """For reading: a database that does not exist yet is not created."""
    location = database_location(db)
    path = sqlite_file(database_url(location))
    if path and not os.path.lexists(path):
        yield None
        return
    with Database(location) as database:
        yield database


@contextmanager
def existing_results(db: Location | None) -> Iterator[Results | None]:
    with existing_database(db) as database:
        yield Results(database) if database else None


def find_target(description: object, threads: object, db: Location | None) -> BaseTarget:
    """An id is sought in the database."""

    def known() -> list[BaseTarget]:
        with existing_database(db) as database:
            return Catalog(database).targets() if database else []

    return resolve_among(description, threads, known)
