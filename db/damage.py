"""Reads rows that may be damaged, as after a failing disk or an edit by hand.

A row is *whole* if it is not damaged. Every store reads through `select_whole`, so one damaged row
is passed over with a warning and the others stay usable. Damage that leaves a plausible value, such
as another latency, cannot be seen.
"""

import functools
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import sqlalchemy as sa

from tensor_ir.errors import DatabaseError, shown

logger = logging.getLogger("tilewright")

T = TypeVar("T")
Row: TypeAlias = sa.Row[Any]

WAY_OUT = "`tilewright db backup NEW_FILE --skip-damaged` saves all that is whole"
# What turning a malformed value into one of our objects raises. Our parsers raise ValueErrors.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_UNREADABLE = object()


class DamagedDatabaseError(DatabaseError):
    """A row or a page that was needed is damaged."""


def load_json(text: str | bytes) -> Any:
    """Decodes a JSON column. Raising here would end the whole query, so bad text gives a marker."""
    try:
        return json.loads(text)
    except MALFORMED:
        return _UNREADABLE


def require(holds: object, otherwise: str) -> None:
    """Raises ValueError unless the condition holds, which marks the row being read as damaged."""
    if not holds:
        raise ValueError(otherwise)


def select_whole(
    connection: sa.Connection,
    query: sa.Select[Any],
    read: Callable[[Row], T],
    what: str,
    *,
    limit: int | None = None,
    damaged: list[Row] | None = None,
) -> list[T]:
    """Gives `read(row)` for each whole row of the query, up to `limit` of them.

    A row is damaged if a value does not suit its column, or if `read` raises. Such a row is named
    as `what` in a warning, and is appended to `damaged`.
    """
    found: list[T] = []
    seen, columns = 0, list(query.selected_columns)
    while True:
        wanted = None if limit is None else limit - len(found)
        rows = connection.execute(query.limit(wanted).offset(seen or None)).all()
        for row in rows:
            try:
                require_types(columns, row)
                found.append(read(row))
            except DatabaseError:
                raise
            except MALFORMED as error:
                warn(f"{name_of(connection)} has {described(what, row[0], error)}")
                if damaged is not None:
                    damaged.append(row)
        seen += len(rows)
        if wanted is None or len(rows) < wanted or len(found) == limit:
            return found


def require_types(columns: Sequence[sa.ColumnElement[Any]], values: Sequence[Any]) -> None:
    """Raises ValueError for a value that does not suit its column.

    SQLite stores any value in any column, so a changed byte can also change a value's type.
    """
    for column, value in zip(columns, values, strict=True):
        if value is None:
            is_whole = getattr(column, "nullable", True)
        elif isinstance(column.type, sa.Double):
            is_whole = isinstance(value, int | float) and math.isfinite(value)
        elif isinstance(column.type, sa.JSON):
            is_whole = value is not _UNREADABLE
        else:
            is_whole = isinstance(value, column.type.python_type)
        if not is_whole:
            raise ValueError(f"its {column.key} is unreadable")


def described(what: str, key: object, error: Exception) -> str:
    """Names a damaged row and what is wrong with it, as a phrase for a message."""
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return f"a damaged {what}, {shown(key)} ({cause[:200]})"


def name_of(connection: sa.Connection) -> str:
    """Gives the name of the connection's database, which has no password in it."""
    return str(connection.info["name"])


def damaged_error(connection: sa.Connection, what: str) -> DamagedDatabaseError:
    """Gives the error for a row that was asked for by its id, and so cannot be passed over."""
    return DamagedDatabaseError(f"{what} is damaged in the database {name_of(connection)}")


@contextmanager
def passing_over_damaged_pages() -> Iterator[None]:
    """Turns damage into a warning, around a read that its caller can do without.

    The block is then cut short, so the statement after it gives the fallback.
    """
    try:
        yield
    except DamagedDatabaseError as error:
        warn(str(error))


@functools.lru_cache(maxsize=1024)
def warn(damage: str) -> None:
    """Logs each piece of damage once, however often it is met."""
    logger.warning("Passed over: %s.", damage)
