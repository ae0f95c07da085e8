"""Whole copies of a database: backups, their restoring, and frozen bundles."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from db import tables
from db.connection import Database
from db.engines import BUSY_TIMEOUT_S
from search_space.errors import DatabaseError

_ROWS_AT_ONCE = 2000
_EVERYTHING = [
    t for t in tables.metadata.sorted_tables if t not in (tables.properties, tables.workers)
]
# All that a lookup or an explanation reads.
_ANSWERS = (
    tables.workloads, tables.targets, tables.tasks, tables.best_schedules, tables.rooflines, tables.models,
)  # fmt: skip


def copy_file(source: Path, path: Path) -> None:
    """Of an SQLite database, which may be in use."""
    try:
        with (
            closing(sqlite3.connect(source, BUSY_TIMEOUT_S)) as old,
            closing(sqlite3.connect(path)) as new,
        ):
            old.backup(new)
    except sqlite3.Error as error:
        raise DatabaseError(f"cannot copy {source}: {error}") from None


def back_up(database: Database, path: Path) -> None:
    """To a new SQLite file, as of one moment, while the database stays in use."""
    if database.path and not database.is_frozen:
        copy_file(database.path, path)
    else:
        with Database(path) as backup:
            _copy(database, backup, _EVERYTHING)


def restore(backup: Database, database: Database) -> None:
    _copy(backup, database, _EVERYTHING)


def freeze(database: Database, path: Path) -> None:
    with Database(path) as bundle:
        _copy(database, bundle, _ANSWERS)
        with bundle.writing() as connection:
            connection.execute(sa.insert(tables.properties).values(name="frozen", value=1))
    with closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA journal_mode = DELETE")  # so that it opens in a read-only folder


def _copy(source: Database, destination: Database, chosen: Sequence[sa.Table]) -> None:
    with source.reading() as reading, destination.writing() as writing:
        if used := [
            table.name for table in chosen if writing.execute(sa.select(table).limit(1)).first()
        ]:
            raise DatabaseError(
                f"{destination.name} already has {used[0]}, and was left untouched; restore into "
                f"an empty database, or merge with `tilewright db import`"
            )
        for table in chosen:
            rows = reading.execute(sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE))
            for part in rows.mappings().partitions():
                writing.execute(sa.insert(table), [dict(row) for row in part])
            if not destination.path and (serial := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
                writing.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
