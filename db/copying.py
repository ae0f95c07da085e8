"""Copies a database as a whole: to back it up, to restore it, or to freeze it as a bundle."""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from db import tables
from db.connection import Database
from db.engines import BUSY_TIMEOUT_S
from db.rows import insert_new
from db.soundness import LASTING_TABLES, Sieve, all_rows, reachable_rows, require_whole
from tensor_ir.errors import DatabaseError

_ROWS_AT_ONCE = 2000
# All that a lookup, a search or an explanation reads.
_BUNDLE_TABLES = (
    tables.workloads, tables.targets, tables.tasks, tables.best_schedules, tables.rooflines, tables.models,
    tables.aliases, tables.search_index,
)  # fmt: skip


def copy_file(source: Path, path: Path) -> None:
    """Copies the pages of an SQLite database, which may be in use. It does not check them."""
    try:
        with (
            closing(sqlite3.connect(source, BUSY_TIMEOUT_S)) as old,
            closing(sqlite3.connect(path)) as new,
        ):
            old.backup(new)
    except sqlite3.Error as error:
        raise DatabaseError(f"cannot copy {source}: {error}") from None


def back_up(database: Database, path: Path) -> None:
    """Copies the database to a new SQLite file, as of one moment, while it stays in use.

    If anything is damaged it raises DamagedDatabaseError, and the file is then of no use.
    """
    if database.path and not database.is_frozen:
        copy_file(database.path, path)
        with Database(path, name=database.name) as backup:
            require_whole(backup)
    else:
        require_whole(database)
        with Database(path) as backup:
            _copy(database, backup, LASTING_TABLES)


def salvage(database: Database, path: Path) -> Counter[str]:
    """Copies every undamaged row to a new SQLite file, and counts those left out, by table.

    A row that needs one that was left out is left out too.
    """
    sieve = Sieve(database)
    kept: dict[sa.Table, set[Any]] = {
        link.column.table: set() for table in LASTING_TABLES for link in table.foreign_keys
    }

    def rows_of(table: sa.Table) -> Iterator[dict[str, Any]]:
        links = [(link.parent, kept[link.column.table]) for link in table.foreign_keys]
        for row in sieve.whole_rows(table, reachable_rows(database, table)):
            values = row._asdict()
            broken = [column for column, keys in links if values[column.name] not in keys]
            if all(column.nullable for column in broken):  # a trial outlives its job
                if table in kept:
                    kept[table].add(row[0])
                yield values | {column.name: None for column in broken}
            else:
                sieve.dropped[table.name] += 1

    with Database(path) as backup, backup.writing() as writing:
        for table in LASTING_TABLES:
            for part in _parts(rows_of(table)):
                insert_new(writing, table, part)
    return sieve.dropped


def restore(backup: Database, database: Database) -> None:
    """Checks a backup, and copies it into an empty database."""
    require_whole(backup)
    _copy(backup, database, LASTING_TABLES)


def freeze(database: Database, path: Path) -> None:
    """Writes a bundle: a read-only SQLite file with only what lookups and explanations read."""
    require_whole(database, _BUNDLE_TABLES)
    with Database(path) as bundle:
        _copy(database, bundle, _BUNDLE_TABLES)
        with bundle.writing() as connection:
            connection.execute(sa.insert(tables.properties).values(name="frozen", value=1))
        bundle.disconnect()
        bundle.maintain("PRAGMA journal_mode = DELETE")  # so that it opens in a read-only folder


def _copy(source: Database, destination: Database, chosen: Sequence[sa.Table]) -> None:
    """Copies the chosen tables in one transaction. They must be empty in the destination."""
    with source.reading() as reading, destination.writing() as writing:
        if used := [
            table.name for table in chosen if writing.execute(sa.select(table).limit(1)).first()
        ]:
            raise DatabaseError(
                f"{destination.name} already has {used[0]}, and was left untouched; restore into "
                f"an empty database, or merge with `tilewright db import`"
            )
        for table in chosen:
            for part in _parts(row._asdict() for row in all_rows(reading, table)):
                writing.execute(sa.insert(table), part)
            # PostgreSQL's sequences do not follow ids that were inserted explicitly.
            if not destination.path and (serial := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
                writing.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))


def _parts(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        yield part
