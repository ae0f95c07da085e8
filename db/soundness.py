"""Goes through a whole database: to find damage in it, or to copy what is not damaged."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import readers, tables
from db.connection import Database
from db.damage import (
    MALFORMED,
    WAY_OUT,
    DamagedDatabaseError,
    Row,
    described,
    require,
    require_types,
    warn,
)
from db.jobs import JobState, read_event, read_item, read_result
from db.names import read_alias
from db.rows import stored_tasks, task_of
from db.studies import read_study, read_study_trial
from db.tokens import read_token
from tensor_ir.errors import DatabaseError
from tensor_ir.targets.matching import wanted_from_json

_ROWS_AT_ONCE = 2000
# The tables that are checked and backed up. Rows of `workers` and `study_asks` expire, and the
# counter in `properties` mends itself.
_PASSING_TABLES = (tables.properties, tables.workers, tables.study_asks)
LASTING_TABLES = [t for t in tables.metadata.sorted_tables if t not in _PASSING_TABLES]
_CHECKS: dict[sa.Table, Callable[[Row], object]] = {
    tables.workloads: lambda row: readers.check_definition(row.definition, row.key),
    tables.targets: lambda row: readers.read_target(row.description, row.key),
    tables.rooflines: readers.read_roofline,
    tables.tasks: readers.require_task_key,
    tables.aliases: read_alias,
    tables.search_index: lambda row: None,
    tables.trials: readers.check_trial,
    tables.best_schedules: readers.read_best_schedule,
    tables.jobs: lambda row: (JobState(row.state), wanted_from_json(row.target)),
    tables.job_workloads: lambda row: (read_item(row), read_result(row)),
    tables.job_events: read_event,
    tables.job_receipts: lambda row: None,
    tables.tokens: read_token,
    tables.models: readers.check_model,
    tables.studies: read_study,
    tables.study_trials: read_study_trial,
}


def require_whole(database: Database, chosen: Sequence[sa.Table] = LASTING_TABLES) -> None:
    """Reads every page and row, and raises a DamagedDatabaseError that says what is damaged."""
    if database.path:
        with database.reading() as connection:
            verdict = str(connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar())
        if verdict != "ok":
            raise _damaged(database, verdict.splitlines()[-1])
        with database.reading() as connection:
            orphan = connection.exec_driver_sql("PRAGMA foreign_key_check").first()
        if orphan:
            raise _damaged(database, f"a row of {orphan[0]} has lost its row of {orphan[2]}")
    sieve = Sieve(database)
    for table in chosen:
        for _ in sieve.whole_rows(table, _rows_in_parts(database, table)):
            pass
    if sieve.findings:
        more = sieve.dropped.total() - 1
        others = f" and {more:,} more" if more > 0 else ""
        raise _damaged(database, f"it has {sieve.findings[0]}{others}")


def _damaged(database: Database, cause: str) -> DamagedDatabaseError:
    return DamagedDatabaseError(f"the database {database.name} is damaged: {cause}; {WAY_OUT}")


class Sieve:
    """A filter that lets undamaged rows through, and keeps count of the others."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.findings: list[str] = []  # the first of each table
        self.dropped: Counter[str] = Counter()

    def whole_rows(self, table: sa.Table, rows: Iterator[Row]) -> Iterator[Row]:
        columns = list(table.columns)
        for row in rows:
            try:
                require_types(columns, row[: len(columns)])
                _CHECKS[table](row)
                if table is tables.best_schedules:
                    self._require_legal(row)
            except DatabaseError:
                raise
            except MALFORMED as error:
                if not self.dropped[table.name]:
                    self.findings.append(described(f"row of {table.name}", row[0], error))
                self.dropped[table.name] += 1
            else:
                yield row

    def _require_legal(self, best: Row) -> None:
        """Checks that a best schedule has its trial, or else that it can be planned."""
        schedule = readers.read_best_schedule(best)
        if best.generator_version != GENERATOR_VERSION:  # the rules may have changed since
            return
        with suppress(DamagedDatabaseError), self._database.reading() as connection:
            if readers.was_tried(connection, best.task_key, schedule):
                return
        row = None
        with suppress(DamagedDatabaseError), self._database.reading() as connection:
            query = stored_tasks().where(tables.tasks.c.key == best.task_key)
            row = connection.execute(query).first()
        require(row, "its task is missing")
        if row and (task := task_of(row)):
            readers.require_legal(task, schedule)


def _rows_in_parts(database: Database, table: sa.Table) -> Iterator[Row]:
    """Yields a table's rows. It reads SQLite in parts, since a reader can hold up the writers."""
    if not database.path:
        with database.reading() as connection:
            yield from all_rows(connection, table)
        return
    number = sa.literal_column("rowid", sa.Integer)
    query = sa.select(table, number.label("row_number")).order_by(number).limit(_ROWS_AT_ONCE)
    part = query
    while True:
        with database.reading() as connection:
            rows = connection.execute(part).all()
        yield from rows
        if len(rows) < _ROWS_AT_ONCE:
            return
        part = query.where(number > rows[-1].row_number)


def all_rows(connection: sa.Connection, table: sa.Table) -> Iterator[Row]:
    yield from connection.execute(sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE))


def reachable_rows(database: Database, table: sa.Table) -> Iterator[Row]:
    """Gives the rows before the first damaged page, and in an SQLite file those after the last."""
    number = sa.literal_column("rowid", sa.Integer)
    queries = [sa.select(table)]
    if database.path:
        queries.append(sa.select(table).order_by(number.desc()))
    for query in queries:
        try:
            with database.reading() as connection:
                yield from connection.execute(query)
            return
        except DamagedDatabaseError:
            warn(f"{database.name} has a damaged page in {table.name}")
