"""What differs between SQLite and PostgreSQL: connecting, starting a transaction, and the clock."""

import os
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from db.damage import load_json
from tensor_ir.errors import DatabaseError, shown

BUSY_TIMEOUT_S = 120
_UNSPILLED_PAGES = 16_384  # 64 MiB, which holds the largest job
_WRITE_LOCK = int.from_bytes(b"tilewrt", "big")
_FIXED_WAL = ((3, 44, 6), (3, 50, 7), (3, 51, 3))  # before these, a checkpoint could lose writes

# SQLite's result codes for trouble that may end by itself, such as a lock or a full disk.
_PASSING_CODES = (
    sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_NOMEM, sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PROTOCOL,
)  # fmt: skip
# PostgreSQL's, beside its operational errors: a read-only server, and a writer that stalled.
_PASSING_STATES = ("25006", "25P03")
_DAMAGED_STATES = ("XX001", "XX002")  # a table's page, and an index's
_SECRET_OPTIONS = ("password", "passwd", "pwd", "secret", "token", "scram_")  # parts of names


class Dialect(NamedTuple):
    """The SQL that differs between the two kinds of database."""

    begin_reading: str
    begin_writing: tuple[str, ...]
    now: str  # seconds since 1970


# Writers take turns on both. So a check and the write that depends on it are atomic, and ids become
# visible in order, which a cursor relies on.
SQLITE = Dialect("BEGIN", ("BEGIN IMMEDIATE",), "(julianday('now') - 2440587.5) * 86400")
POSTGRESQL = Dialect(
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
    (f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})",),
    "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
)


def database_url(location: str | os.PathLike[str]) -> sa.URL:
    """Gives the URL for a file path or a URL's text. Its errors never show a password."""
    if (
        not isinstance(location, str | os.PathLike)
        or "\0" in (text := os.fspath(location))
        or not text
    ):
        may_hold_password = "://" in repr(location)
        given = type(location) if may_hold_password else location
        raise DatabaseError(f"db must be a file path or an SQLAlchemy URL, not {shown(given)}")
    if "://" not in text:
        return sa.URL.create(
            "sqlite",
            database=text if text == ":memory:" else str(Path(text).expanduser().absolute()),
        )
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise DatabaseError("db is neither a file path nor a well-formed SQLAlchemy URL") from None
    if "@" in (url.host or "") or (url.host and "@" in (url.database or "")):
        # The rest of the password would be shown as the host's or the database's name.
        raise DatabaseError("db is not a well-formed URL; in a password, write @ as %40")
    return url.set(drivername="postgresql") if url.drivername == "postgres" else url


def public_name(url: sa.URL) -> str:
    """Names a database in messages and logs, without any password that its URL holds."""
    if path := sqlite_file(url):
        return str(path)
    secret = [name for name in url.query if any(word in name.lower() for word in _SECRET_OPTIONS)]
    hidden = url.update_query_dict(dict.fromkeys(secret, "***"))
    return hidden.render_as_string(hide_password=True).replace("%2A", "*")


def may_pass(error: sa.exc.DBAPIError) -> bool:
    """Tells whether the same transaction may succeed later, with nothing mended by hand."""
    if isinstance(error.orig, sqlite3.Error):
        return _sqlite_code(error) in _PASSING_CODES
    state = getattr(error.orig, "sqlstate", None)
    return isinstance(error, sa.exc.OperationalError) or state in _PASSING_STATES


def is_damage(error: sa.exc.DBAPIError) -> bool:
    """Tells whether the driver reports a corrupt page or index."""
    state = getattr(error.orig, "sqlstate", None)
    return _sqlite_code(error) == sqlite3.SQLITE_CORRUPT or state in _DAMAGED_STATES


def _sqlite_code(error: sa.exc.DBAPIError) -> int:
    """Gives the primary result code, which is the low byte of the extended one."""
    return int(getattr(error.orig, "sqlite_errorcode", 0)) & 0xFF


def sqlite_file(url: sa.URL) -> Path | None:
    """Gives the file that the URL names, or None for a server or an in-memory database."""
    is_file = url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:")
    return Path(str(url.database)).absolute() if is_file else None


def has_safe_wal(version: tuple[int, ...] = sqlite3.sqlite_version_info) -> bool:
    """Tells whether this SQLite has the fix without which its write-ahead log can lose writes."""
    return version >= _FIXED_WAL[-1] or any(
        version[:2] == v[:2] and version >= v for v in _FIXED_WAL
    )


def sqlite_engine(path: Path) -> sa.Engine:
    """Makes the engine for an SQLite file, and creates the file's folder if it is missing."""
    try:
        if path.is_dir():
            raise DatabaseError(
                f"{path} is a folder; name a database file, like {path / 'tilewright.db'}"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        # SQLite takes a file shorter than two bytes for an empty database, and would overwrite it.
        if path.exists() and path.stat().st_size == 1:
            raise DatabaseError(f"{path} is not a Tilewright database; name another file")
    except OSError as error:
        raise DatabaseError(f"cannot create the database {path}: {error.strerror}") from None
    arguments = {"timeout": BUSY_TIMEOUT_S, "isolation_level": None}  # `Database` says BEGIN itself
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args=arguments,
        max_overflow=-1,
        json_deserializer=load_json,
    )

    @sa.event.listens_for(engine, "connect")
    def set_up(connection: Any, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        # A large write that spilled to the file would lock readers out until it had ended.
        connection.execute(f"PRAGMA cache_spill = {_UNSPILLED_PAGES}")
        # One byte that is not UTF-8 would otherwise end the whole query.
        connection.text_factory = lambda text: text.decode(errors="replace")

    return engine


def postgresql_engine(url: sa.URL) -> sa.Engine:
    try:
        engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={"connect_timeout": url.query.get("connect_timeout", 10)},
            max_overflow=20,
            json_deserializer=load_json,
        )
    except ImportError:
        raise DatabaseError(
            "PostgreSQL needs a driver: pip install 'tilewright[postgres]'"
        ) from None

    @sa.event.listens_for(engine, "connect")
    def limit_stalls(connection: Any, _: object) -> None:
        """Has the server drop a stalled transaction, so a frozen writer blocks no other."""
        connection.execute(f"SET idle_in_transaction_session_timeout = '{BUSY_TIMEOUT_S}s'")
        connection.commit()

    return engine
