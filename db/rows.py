"""Stores and reads what identifies a task, and has the statements that several stores share."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from db import tables
from db.damage import MALFORMED, Row, require, select_whole
from db.names import Alias, add_aliases, own_aliases
from db.readers import check_definition, read_target, require_task_key
from tensor_ir.canonical import describe
from tensor_ir.errors import WorkloadError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload


def insert_new(
    connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]
) -> None:
    """Inserts the rows, and leaves out any whose key is already there."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    if rows:
        connection.execute(dialect.insert(table).on_conflict_do_nothing(), list(rows))


def count_change(connection: sa.Connection) -> None:
    """Raises the counter that caches of lookups watch.

    Call it with any write that may alter a lookup's answer.
    """
    counter = sa.update(tables.properties).filter_by(name="changes")
    connection.execute(counter.values(value=tables.properties.c.value + 1))


def size_of(definition: Mapping[str, Any]) -> float:
    """Gives a workload's total size: the sum of the logarithms of its inputs' extents."""
    return sum(math.log2(n) for _, shape, *_ in definition["inputs"] for n in shape)


def task_rows(task: Task) -> dict[sa.Table, dict[str, Any]]:
    """Gives the row that a task needs in each of `workloads`, `targets` and `tasks`."""
    workload, target, definition = task.workload, task.target, describe(task.workload.program)
    described = {"name": workload.name, "definition": definition, "size": size_of(definition)}
    described["range_key"] = workload.range_key if workload.sizing else None
    keys = {"workload_key": workload.key, "target_key": target.key, "threads": target.threads}
    return {
        tables.workloads: {"key": workload.key, "family_key": workload.family_key} | described,
        tables.targets: {"key": target.key, "description": target.to_json()},
        tables.tasks: {"key": task.key} | keys,
    }


def insert_task(
    connection: sa.Connection, task: Task, keeps_names: bool = True, aliases: Sequence[Alias] = ()
) -> None:
    """Stores what identifies a task, and writes any of it anew that is damaged.

    With `keeps_names`, the workload's own names and order are kept for its exports. Once the task
    has a result they never change, so that neither does the signature of an export. Later
    names become aliases. `aliases` replaces those of the task's own workload.
    """
    rows = task_rows(task)
    if keeps_names and not _has_settled_names(connection, task):
        rows[tables.tasks]["tuned_as"] = json.dumps(task.workload.to_json())
    for table, row in rows.items():
        stored = connection.execute(sa.select(table).filter_by(key=row["key"])).mappings().first()
        if stored is None:
            insert_new(connection, table, [row])
        elif wrong := {k: v for k, v in row.items() if not _may_stay(k, stored[k], v, row["key"])}:
            connection.execute(sa.update(table).filter_by(key=row["key"]).values(wrong))
    own = own_aliases(task) if keeps_names else [Alias(task.workload.name, "", None)]
    add_aliases(connection, task, aliases or own)


def _may_stay(column: str, stored: Any, new: Any, key: str) -> bool:
    """Tells whether a stored value is undamaged, and so need not be written anew.

    A workload's name and a target's description stay those of whichever task came first.
    """
    if column == "name":
        return isinstance(stored, str)
    if column == "description":
        with suppress(*MALFORMED):
            return bool(read_target(stored, key))
    return bool(stored == new)


def _has_settled_names(connection: sa.Connection, task: Task) -> bool:
    query = stored_tasks().join(tables.best_schedules).where(tables.tasks.c.key == task.key)
    row = connection.execute(query).first()
    return bool(row and tuned_description(row))


def stored_tasks() -> sa.Select[Any]:
    """Gives a query for tasks with their workloads and targets, whose rows `task_of` reads."""
    tasks, workloads = tables.tasks, tables.workloads
    columns = workloads.c.name, workloads.c.definition, tables.targets.c.description
    return sa.select(tasks, *columns).select_from(tasks).join(workloads).join(tables.targets)


def stored_targets(connection: sa.Connection) -> list[BaseTarget]:
    query = sa.select(tables.targets).order_by(tables.targets.c.key)
    return select_whole(connection, query, lambda r: read_target(r.description, r.key), "target")


def is_kind(connection: sa.Connection, kind: str) -> sa.ColumnElement[bool]:
    """Gives the SQL condition that a task's target is of this kind.

    The kinds are read in Python, as SQL's JSON functions would fail on one damaged description.
    """
    keys = [target.key for target in stored_targets(connection) if target.kind == kind]
    return tables.tasks.c.target_key.in_(keys)


def whole_task_row(row: Row) -> Row:
    """Checks a row of `stored_tasks` without parsing its program."""
    require_task_key(row)
    check_definition(row.definition, row.workload_key)
    target_of(row)
    return row


def target_of(row: Row) -> BaseTarget:
    return read_target(row.description, row.target_key, row.threads)


def task_of(row: Row) -> Task | None:
    """Rebuilds the task from a row of `stored_tasks`, or gives None if it cannot.

    That happens for a program so near a limit that its canonical text, which is longer, is past it.
    """
    try:
        task = Task(Workload.from_definition(row.name, row.definition), target_of(row))
    except WorkloadError:
        return None
    return task if task.key == row.key else None


def input_shapes(description: Mapping[str, Any]) -> list[list[int]]:
    """Gives the shapes in a workload's JSON. A loop nest's fixed numbers have none."""
    return [x["shape"] for x in description["inputs"].values() if not isinstance(x, int)]


def tuned_description(row: Row) -> dict[str, Any] | None:
    """Gives the workload with the names and order that it was tuned with, if they were kept."""
    with suppress(*MALFORMED):
        description: dict[str, Any] = json.loads(row.tuned_as)
        if "dims" in description:
            require(Workload.parse(description).key == row.workload_key, "differs")
            return description
        shapes = sorted(input_shapes(description))
        require(shapes == sorted(shape for _, shape, *_ in row.definition["inputs"]), "differs")
        return description
    return None
