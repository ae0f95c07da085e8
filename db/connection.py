"""Opens a database, brings its tables up to date, and owns every commit and rollback."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import sqlalchemy as sa

from db import engines
from db.damage import WAY_OUT, DamagedDatabaseError, passing_over_damaged_pages
from db.tables import REVISION, VERSION_TABLE, properties
from tensor_ir.errors import DatabaseError, DatabaseUnavailableError, FrozenError

_MIGRATIONS = Path(__file__).parent / "migrations"
_RECONNECT_PAUSE_S = 0.25
_migrating = threading.Lock()  # Alembic keeps its context in a global


class Database:
    """An open database. The stores take their transactions from `reading` and `writing`.

    A failure of the driver leaves here as a DatabaseError whose message is fit for a user.
    """

    def __init__(
        self, location: str | os.PathLike[str], patience_s: float = 0, name: str | None = None
    ) -> None:
        """Opens `location`, a file path or an SQLAlchemy URL. A missing file is created.

        Once it is open, a transaction waits up to `patience_s` for a server that is restarting.
        Messages about a temporary copy use the `name` of its original.
        """
        self.url = engines.database_url(location)
        self.path = engines.sqlite_file(self.url)
        self.name = name or engines.public_name(self.url)
        self.location = str(self.path or self.url.render_as_string(hide_password=False))
        if self.path:
            self._engine, self._dialect = engines.sqlite_engine(self.path), engines.SQLITE
        elif self.url.get_backend_name() == "postgresql":
            self._engine, self._dialect = engines.postgresql_engine(self.url), engines.POSTGRESQL
        elif self.url.get_backend_name() == "sqlite":
            raise DatabaseError("an in-memory database would lose every trial; give a file path")
        else:
            raise DatabaseError(f"cannot open {self.name}: use an SQLite file or PostgreSQL")
        # The database's own time, so that all replicas go by one clock.
        self.now = sa.literal_column(f"({self._dialect.now})", sa.Double)
        self.current_location = self.location  # of the upgraded copy, if it is an old bundle
        self.is_frozen, self._patience_s = False, 0.0
        self._upgraded_copy: tempfile.TemporaryDirectory[str] | None = None
        try:
            self._bring_up_to_date()
        except BaseException:
            self.close()
            raise
        self._patience_s = patience_s

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def disconnect(self) -> None:
        """Closes the idle connections. The next transaction makes a new one."""
        self._engine.dispose()

    def close(self) -> None:
        self.disconnect()
        if self._upgraded_copy:
            self._upgraded_copy.cleanup()

    def reading(self) -> AbstractContextManager[sa.Connection]:
        """Opens a transaction for reading, in which all statements see the same state."""
        return self._transaction([self._dialect.begin_reading])

    def writing(self) -> AbstractContextManager[sa.Connection]:
        """Opens a transaction for writing. It waits at its start until no other writer is open."""
        self.require_writable()
        return self._transaction(self._dialect.begin_writing)

    def require_writable(self) -> None:
        if self.is_frozen:
            raise FrozenError(
                f"{self.name} is a frozen bundle, which only answers lookups; to go on from it, "
                f"use `tilewright db import` into another database"
            )

    def maintain(self, statement: str) -> None:
        """Runs an SQLite statement that cannot be inside a transaction, such as VACUUM."""
        with self._transaction([statement]):
            pass

    @contextmanager
    def _transaction(self, begin: Sequence[str]) -> Iterator[sa.Connection]:
        try:
            with self._begun(begin) as connection:
                connection.info["name"] = self.name
                yield connection
                connection.commit()
        except sa.exc.TimeoutError:
            raise DatabaseUnavailableError(f"all connections to {self.name} are busy") from None
        except sa.exc.DBAPIError as error:
            raise self._explained(error) from None
        except UnicodeDecodeError:  # of SQLite's own message, which quotes the damaged schema
            raise self._damaged("its schema is unreadable") from None

    def _explained(self, error: sa.exc.DBAPIError) -> DatabaseError:
        """Gives our own error for a driver's, by whether it is damage, an outage or neither."""
        cause = str(error.orig).strip().partition("\n")[0]
        if "not a database" in cause:
            return self._not_ours("it is not an SQLite file")
        if engines.is_damage(error):
            return self._damaged(cause)
        if not engines.may_pass(error):
            return DatabaseError(f"cannot use the database {self.name}: {cause}")
        if not self.path:  # after a failover, only a new connection reaches the new primary
            self._engine.dispose()
        return DatabaseUnavailableError(f"cannot use the database {self.name}: {cause}")

    def _damaged(self, cause: str) -> DamagedDatabaseError:
        return DamagedDatabaseError(f"the database {self.name} is damaged ({cause}); {WAY_OUT}")

    def _begun(self, statements: Sequence[str]) -> sa.Connection:
        """Gives a connection on which the opening statements of a transaction have run.

        A pooled connection to a server may be from before a restart, so it always gets a second
        attempt.
        """
        end, is_first = time.monotonic() + self._patience_s, True
        while True:
            connection = None
            try:
                connection = self._engine.connect()
                for statement in statements:
                    connection.exec_driver_sql(statement)
                return connection
            except BaseException as error:
                if connection:
                    connection.close()
                may_pass = not self.path and isinstance(error, sa.exc.OperationalError)
                if not may_pass or not (is_first or time.monotonic() < end):
                    raise
            time.sleep(0 if is_first else _RECONNECT_PAUSE_S)
            is_first = False

    def _not_ours(self, reason: str) -> DatabaseError:
        return DatabaseError(
            f"{self.name} is not a Tilewright database: {reason}. It was left untouched; name another file"
        )

    def _bring_up_to_date(self) -> None:
        """Migrates the tables if they are not current, and finds out whether this is a bundle."""
        with self.reading() as connection:
            revision = self._revision(connection)
        is_frozen = False
        with passing_over_damaged_pages(), self.reading() as connection:
            is_frozen = revision is not None and _is_marked_frozen(connection, revision)
        if revision != REVISION:
            if is_frozen and self.path:  # a bundle never changes, so a copy is brought up to date
                self._engine.dispose()
                self._upgraded_copy = tempfile.TemporaryDirectory()
                copy = shutil.copyfile(self.path, Path(self._upgraded_copy.name, "bundle.db"))
                self._engine, self.current_location = engines.sqlite_engine(copy), str(copy)
            self._migrate()
            if self.path and engines.has_safe_wal():
                self.maintain("PRAGMA journal_mode = WAL")
        self.is_frozen = is_frozen

    def _migrate(self) -> None:
        # Alembic takes a third of a second to import, so only a database that needs it pays.
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        with _migrating, self.writing() as connection:
            if (revision := self._revision(connection)) not in (None, *known):
                raise DatabaseError(
                    f"{self.name} was written by a newer release (revision {revision}; this one "
                    f"knows up to {REVISION}). It was left untouched; upgrade Tilewright"
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")

    def _revision(self, connection: sa.Connection) -> str | None:
        """Gives the schema's revision, or None if empty. It refuses a foreign database."""
        tables = sa.inspect(connection).get_table_names()
        if VERSION_TABLE in tables:
            return str(
                connection.scalar(
                    sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
                )
            )
        if tables:
            raise self._not_ours(f"it holds other tables ({', '.join(tables[:3])})")
        return None


def _is_marked_frozen(connection: sa.Connection, revision: str) -> bool:
    if revision != REVISION and not sa.inspect(connection).has_table(properties.name):
        return False
    return bool(connection.scalar(sa.select(properties.c.value).filter_by(name="frozen")))
