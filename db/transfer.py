"""Exports what was learned as JSON Lines, and merges such a file or another database in.

The first line names the format and the last counts the others, so a cut file is noticed. Between
them, a task comes with its best schedule and its trials; then rooflines and studies' trials.
"""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from db import tables
from db.connection import Database
from db.damage import select_whole
from db.names import Alias, aliases_of, index_result
from db.results import latency_columns, stored_best, trial_row
from db.rows import (
    count_change,
    insert_new,
    insert_task,
    stored_tasks,
    target_of,
    tuned_description,
    whole_task_row,
)
from tensor_ir.canonical import digest
from tensor_ir.disturbance import Disturbed, best_first
from tensor_ir.errors import InputError, shown
from tensor_ir.fields import whole_number
from tensor_ir.schedule import Schedule
from tensor_ir.targets.calibration import Calibration
from tensor_ir.targets.kinds import target_from_json
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tensor_ir.workload import Workload, checked_name

FORMAT, FORMAT_VERSION = "tilewright-export", 1

_GZIP_MAGIC = b"\x1f\x8b"
_BEST = ("generator_version", "schedule", "latency_s", "is_disturbed", "measured_at")
_TRIAL = (
    "generator_version",
    "schedule",
    "status",
    "latency_s",
    "is_disturbed",
    "code_key",
    "detail",
    "created_at",
)
_STUDY_TRIAL = ("study", "device", "config", "latency_s", "created_at", "detail")
_Record = dict[str, Any]
_Merge = Callable[[sa.Connection], None]


def records(database: Database, with_trials: bool = True) -> Iterator[_Record]:
    """Yields the records of an export, from a database that has passed `require_whole`.

    Each task is read in transactions of its own, so that tuning goes on meanwhile.
    """

    def rows(table: sa.Table, fields: Iterable[str], **key: str) -> list[_Record]:
        query = sa.select(*(table.c[field] for field in fields)).filter_by(**key)
        with database.reading() as connection:
            return [
                dict(row)
                for row in connection.execute(query.order_by(*table.primary_key)).mappings()
            ]

    with database.reading() as connection:
        query = stored_tasks().order_by(tables.tasks.c.key)
        tasks = select_whole(connection, query, whole_task_row, "task")
    for row in tasks:
        best = rows(tables.best_schedules, _BEST, task_key=row.key)
        trials = rows(tables.trials, _TRIAL, task_key=row.key) if with_trials else []
        if best or trials:
            described = {
                "name": row.name,
                "definition": row.definition,
                "target": target_of(row).to_json(),
            }
            if tuned := tuned_description(row):
                described["tuned_as"] = json.dumps(tuned)  # as text, which keeps the inputs' order
            with database.reading() as connection:
                aliases = aliases_of(connection, [row.key])[row.key]
            described["aliases"] = [alias._asdict() for alias in aliases]
            yield {"kind": "task", **described, "best": best[0] if best else None, "trials": trials}
    targets = {
        row["key"]: row["description"] for row in rows(tables.targets, ["key", "description"])
    }
    for roofline in rows(tables.rooflines, tables.rooflines.c.keys()):
        yield {"kind": "roofline", "target": targets[roofline.pop("target_key")], **roofline}
    for trial in rows(tables.study_trials, _STUDY_TRIAL):
        yield {"kind": "study_trial", **trial}


def write_export(found: Iterable[_Record], path: Path, is_compressed: bool) -> None:
    """Writes the records between a line that names the format and one that counts them."""
    with (gzip.open if is_compressed else open)(path, "wt", encoding="utf-8") as file:
        print(json.dumps({"format": FORMAT, "version": FORMAT_VERSION}), file=file)
        count = 0
        for record in found:
            print(json.dumps(record, separators=(",", ":")), file=file)
            count += 1
        print(json.dumps({"kind": "end", "records": count}), file=file)


def read_export(path: Path) -> Iterator[_Record]:
    """Yields the records of an export, gzipped or not. A bad or cut file raises InputError."""
    count, number = 0, 1
    try:
        with path.open("rb") as raw:
            is_compressed = raw.read(2) == _GZIP_MAGIC
        with (gzip.open if is_compressed else open)(path, "rt", encoding="utf-8-sig") as file:
            _require_format(json.loads(file.readline() or "null"), path)
            for number, line in enumerate(file, 2):  # noqa: B007 (the error below names it)
                if not line.strip():
                    continue
                record = json.loads(line)
                if record != {"kind": "end", "records": count}:
                    count += 1
                    yield record
                else:
                    if file.read().strip():
                        raise InputError(
                            f"{path} goes on after its last line; import each export alone"
                        )
                    return
    except InputError:
        raise
    except (ValueError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path} is damaged at line {number}, or is not an export") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    raise InputError(f"{path} is cut short: its last line is missing")


def _require_format(header: Any, path: Path) -> None:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError(f"{path} is not a Tilewright export or database")
    if header.get("version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {shown(header.get('version'))}, and this release reads "
            f"{FORMAT_VERSION}; upgrade Tilewright"
        )


def merge(database: Database, source: Callable[[], Iterable[_Record]]) -> Counter[str]:
    """Adds the source's records to the database, and gives how many rows were new.

    The source is read twice, first only to check it, so that a bad one changes nothing.
    """
    database.require_writable()
    added: Counter[str] = Counter()
    for number, record in enumerate(source(), 1):
        try:
            _parsed(record, added)
        except (
            InputError,
            KeyError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
        ) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"nothing was imported, as record {number} is malformed: {cause}"
            ) from None
    before = _sizes(database)
    for record in source():
        store = _parsed(record, added)
        with database.writing() as connection:
            store(connection)
    return added + (_sizes(database) - before)


def _sizes(database: Database) -> Counter[str]:
    counted = {"trials": tables.trials, "study trials": tables.study_trials}
    with database.reading() as connection:
        count = sa.select(sa.func.count()).select_from
        return Counter(
            {name: connection.scalar(count(table)) or 0 for name, table in counted.items()}
        )


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise ValueError(f"{shown(value)} is not a positive number")
    return float(value)


def _latency(fields: Mapping[str, Any]) -> float:
    """Reads a latency with its `is_disturbed` flag, which the first release's exports lack."""
    latency_s = _positive(fields["latency_s"])
    return Disturbed(latency_s) if fields.get("is_disturbed") else latency_s


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{shown(value)} is not text")
    return value


def _parsed(record: _Record, added: Counter[str]) -> _Merge:
    """Checks a record, and gives the function that stores it."""
    if record["kind"] == "task":
        return _parsed_task(record, added)
    if record["kind"] == "roofline":
        target = target_from_json(record["target"])
        limits = {key: _positive(record[key]) for key in ("float32_flops", "memory_bytes_per_s")}
        calibration = record.get("calibration")  # which the first release's exports lack
        if calibration is not None:
            Calibration.from_json(calibration)
        identity = {
            "target_key": target.key,
            "threads": whole_number("threads", record["threads"], 1, 2**20),
        }
        rows: dict[sa.Table, _Record] = {
            tables.targets: {"key": target.key, "description": target.to_json()},
            tables.rooflines: identity | limits | {"calibration": calibration},
        }
    elif record["kind"] == "study_trial":
        latency_s = None if record["latency_s"] is None else _positive(record["latency_s"])
        row = {key: _text(record[key]) for key in ("study", "device")} | {
            "config": dict(record["config"])
        }
        known = {"config_key": digest(row["config"]), "created_at": _positive(record["created_at"])}
        result = {"latency_s": latency_s, "detail": _text(record.get("detail", ""))}
        rows = {tables.study_trials: {**row, **known, **result}}
    else:
        raise ValueError(f"its kind is {shown(record['kind'])}")

    def store(connection: sa.Connection) -> None:
        for table, values in rows.items():
            insert_new(connection, table, [values])

    return store


def _parsed_task(record: _Record, added: Counter[str]) -> _Merge:
    """Checks a task's record, and gives the function that stores it with its trials and result."""
    workload = Workload.from_definition(record["name"], record["definition"])
    tuned = Workload.parse(json.loads(record["tuned_as"])) if "tuned_as" in record else None
    if tuned and tuned.key != workload.key:
        raise ValueError("the workload that it was tuned as computes something else")
    task = Task(tuned or workload, target_from_json(record["target"]))
    aliases = [_parsed_alias(fields, task, record) for fields in record.get("aliases", ())]

    def generator(fields: Mapping[str, Any]) -> _Record:
        return {
            "generator_version": whole_number(
                "the generator", fields["generator_version"], 0, 2**30
            )
        }

    trials = []
    for fields in record["trials"]:
        latency_s = None if fields["latency_s"] is None else _latency(fields)
        schedule, status = Schedule.from_json(fields["schedule"]), Status(fields["status"])
        code_key, detail = _text(fields["code_key"])[:32], _text(fields["detail"])
        trial = Trial(schedule, status, latency_s, code_key, detail)
        trials.append(
            trial_row(task, trial)
            | generator(fields)
            | {"created_at": _positive(fields["created_at"])}
        )
    best: _Record = {}
    if fields := record["best"]:
        schedule = Schedule.from_json(fields["schedule"])
        task.plan(schedule)
        best = {"task_key": task.key, "schedule": schedule.to_json(), **generator(fields)}
        best |= {
            **latency_columns(_latency(fields)),
            "measured_at": _positive(fields["measured_at"]),
        }

    def store(connection: sa.Connection) -> None:
        insert_task(connection, task, tuned is not None, aliases)
        insert_new(connection, tables.trials, trials)
        if best and _replaces_best(connection, task, best):
            added["schedules"] += 1

    return store


def _parsed_alias(fields: Mapping[str, Any], task: Task, record: _Record) -> Alias:
    text = fields["workload"]
    is_checked = text in (None, record.get("tuned_as"))
    if not is_checked and Workload.parse(json.loads(text)).key != task.workload.key:
        raise ValueError(f"its alias {shown(fields['name'])} computes something else")
    return Alias(checked_name(fields["name"]), _text(fields["from_op"]), text)


def _replaces_best(connection: sa.Connection, task: Task, best: _Record) -> bool:
    """Stores `best` if it beats the task's stored result, and tells whether it did.

    A newer generator's result wins, then one that was not disturbed, and then the faster one.
    """
    table, key = tables.best_schedules, {"task_key": best["task_key"]}
    old = stored_best(connection, task)
    standing = -best["generator_version"], best_first(_latency(best))
    if old and (-old.generator_version, best_first(old.latency_s)) <= standing:
        return False
    connection.execute(sa.delete(table).filter_by(**key))
    connection.execute(sa.insert(table), best)
    index_result(connection, task.key)
    count_change(connection)
    return True
