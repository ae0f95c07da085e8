"""Where the database and the cache lie. This imports no backend and no database, so that it loads quickly."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeAlias

from platformdirs import user_cache_path, user_data_path

Location: TypeAlias = str | os.PathLike[str]


def database_location(db: Location | None) -> Location:
    if db is not None:
        return db
    return os.environ.get("TILEWRIGHT_DB") or user_data_path("tilewright") / "tilewright.db"


def cache_location() -> Path:
    """Gives the folder for what can be made again, such as compiled code."""
    return Path(os.environ.get("TILEWRIGHT_CACHE") or user_cache_path("tilewright"))


def _plain_file(db: Location | None) -> Path | None:
    location = database_location(db)
    is_plain = isinstance(location, str | os.PathLike) and "://" not in os.fspath(location)
    return Path(location).expanduser().absolute() if is_plain else None


def result_state(db: Location | None, task_key: str) -> object:
    """Gives a value that stays the same for as long as one task's result does."""
    if (path := _plain_file(db)) and os.path.lexists(path):
        with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(path)) as connection:
            query = "SELECT measured_at FROM best_schedules WHERE task_key = ?"
            return connection.execute(query, [task_key]).fetchone()
    return database_state(db)


def database_state(db: Location | None) -> object:
    """Gives a value that stays the same for as long as every lookup in a database has the same answer.

    A plain file is asked directly, since importing SQLAlchemy takes longer than loading a model.
    """
    if path := _plain_file(db):
        if not os.path.lexists(path):
            return None
        with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(path)) as connection:
            counter = connection.execute("SELECT value FROM properties WHERE name = 'changes'")
            return str(path), path.stat().st_ino, counter.fetchall()
    from db.catalog import Catalog
    from tilewright.storage import existing_database

    with existing_database(db) as database:  # this also says what is wrong with a file
        return database and (database.name, Catalog(database).changes())
