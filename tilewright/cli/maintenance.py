"""What `db` does."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from db import copying, pruning, transfer
from db.connection import Database
from db.engines import database_url, sqlite_file
from db.soundness import require_whole
from db.tables import REVISION
from tensor_ir.errors import InputError
from tilewright.cli import reports
from tilewright.storage import database_location, database_name, existing_database

_SQLITE_START = b"SQLite format 3\0"


@contextmanager
def _existing(db: str | Path | None) -> Iterator[Database]:
    path = sqlite_file(database_url(database_location(db)))
    if path and path.is_file() and not path.stat().st_size:  # opening would make a new one of it
        raise InputError(f"there is no database at {path}: the file is empty")
    with existing_database(db) as database:
        if database is None:
            raise InputError(f"there is no database at {database_name(db)}")
        yield database


@contextmanager
def _replacing(file: Path, source: Database, force: bool) -> Iterator[Path]:
    """The file appears whole or not at all."""
    try:
        if file.exists() and source.path and file.samefile(source.path):
            raise InputError(f"{file} is the database itself; name another file")
        if file.exists() and not force:
            raise InputError(f"{file} exists; name another file, or give --force")
        if any(Path(f"{file}-{log}").exists() for log in ("wal", "journal")):
            # SQLite would apply that log to the new file, and so damage it.
            raise InputError(f"{file} is a database in use; name another file")
        with tempfile.TemporaryDirectory(dir=file.absolute().parent) as folder:
            yield (draft := Path(folder, "draft"))
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    print(f"Wrote {file} ({file.stat().st_size:,} bytes).", file=sys.stderr)


def _is_database(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            return opened.read(len(_SQLITE_START)) == _SQLITE_START
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


@contextmanager
def _source(file: Path) -> Iterator[Database]:
    """Opening a file of an older release would migrate it, so a copy is opened."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            copying.copy_file(file, copy := Path(folder, file.name))
            with Database(copy, name=str(file)) as database:
                yield database
    except OSError as error:
        raise InputError(f"cannot make a temporary copy of {file}: {error.strerror}") from None


def info(db: str | None, as_json: bool) -> None:
    with _existing(db) as database:
        about = {"database": database.name, "revision": REVISION, "frozen": database.is_frozen}
        facts = about | pruning.count_rows(database)
    print(
        reports.as_json(facts) if as_json else reports.table({k: str(v) for k, v in facts.items()})
    )


def export(db: str | None, file: Path, is_bundle: bool, with_trials: bool, force: bool) -> None:
    with _existing(db) as database, _replacing(file, database, force) as draft:
        if is_bundle:
            copying.freeze(database, draft)
        else:
            require_whole(database)
            transfer.write_export(
                transfer.records(database, with_trials), draft, file.suffix == ".gz"
            )


def merge(db: str | None, file: Path, as_json: bool) -> None:
    is_database = _is_database(file)
    with Database(database_location(db)) as database:
        if is_database:
            with _source(file) as source:
                require_whole(source)
                added = transfer.merge(database, partial(transfer.records, source))
        else:
            added = transfer.merge(database, partial(transfer.read_export, file))
    counts = {name: added[name] for name in ("schedules", "trials", "study trials")}
    text = "New or faster: " + ", ".join(f"{count:,} {name}" for name, count in counts.items())
    print(reports.as_json(counts) if as_json else text)


def back_up(db: str | None, file: Path, force: bool, skip_damaged: bool = False) -> None:
    if skip_damaged and file.exists():
        raise InputError(f"{file} exists, and --skip-damaged never replaces a file; name another")
    with _existing(db) as database, _replacing(file, database, force) as draft:
        if not skip_damaged:
            copying.back_up(database, draft)
        else:
            for table, count in copying.salvage(database, draft).items():
                print(f"Left out {count:,} row(s) of {table}.", file=sys.stderr)


def restore(db: str | None, file: Path) -> None:
    if not _is_database(file):
        raise InputError(f"{file} is not a backup; for an export, use `tilewright db import`")
    with _source(file) as backup, Database(database_location(db)) as database:
        copying.restore(backup, database)
    print(f"Restored {file} into {database.name}.", file=sys.stderr)


def prune(db: str | None, what: pruning.Pruning, is_dry_run: bool, as_json: bool) -> None:
    if what == pruning.Pruning():
        raise InputError("say what to drop: --jobs-older-than, --stale or --keep-trials")
    with _existing(db) as database:
        counts = pruning.prune(database, what, is_dry_run)
    verb = "Would drop" if is_dry_run else "Dropped"
    text = f"{verb} {counts['jobs']:,} job(s) and {counts['trials']:,} trial(s)"
    print(reports.as_json(counts) if as_json else text)
