"""Statements and conversions that several of the stores need."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from db import tables
from search_space.canonical import describe
from search_space.errors import WorkloadError
from search_space.task import AnyTarget, Task, target_from_json
from search_space.workload import Workload


def insert_new(
    connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]
) -> None:
    """A row whose key is already there is left out."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    if rows:
        connection.execute(dialect.insert(table).on_conflict_do_nothing(), list(rows))


def count_change(connection: sa.Connection) -> None:
    """Call it with any write that may alter a lookup's answer."""
    counter = sa.update(tables.properties).filter_by(name="changes")
    connection.execute(counter.values(value=tables.properties.c.value + 1))


def size_of(definition: Mapping[str, Any]) -> float:
    return sum(math.log2(n) for _, shape, *_ in definition["inputs"] for n in shape)


def task_rows(task: Task) -> dict[sa.Table, dict[str, Any]]:
    workload, target, definition = task.workload, task.target, describe(task.workload.program)
    described = {"name": workload.name, "definition": definition, "size": size_of(definition)}
    keys = {"workload_key": workload.key, "target_key": target.key, "threads": target.threads}
    return {
        tables.workloads: {"key": workload.key, "family_key": workload.family_key} | described,
        tables.targets: {"key": target.key, "description": target.to_json()},
        tables.tasks: {"key": task.key} | keys,
    }


def insert_task(connection: sa.Connection, task: Task) -> None:
    for table, row in task_rows(task).items():
        insert_new(connection, table, [row])


def stored_tasks() -> sa.Select[Any]:
    """Rows for `task_of`."""
    tasks, workloads = tables.tasks, tables.workloads
    columns = tasks.c.key, tasks.c.threads, workloads.c.name, workloads.c.definition
    query = sa.select(*columns, tables.targets.c.description).select_from(tasks)
    return query.join(workloads).join(tables.targets)


def is_kind(kind: str) -> Any:
    return tables.targets.c.description["kind"].as_string() == kind


def target_of(row: sa.Row[Any]) -> AnyTarget:
    """The description has the threads of whichever task came first."""
    threads = {"threads": row.threads} if "threads" in row.description else {}
    return _target(json.dumps(row.description | threads))


@functools.lru_cache(maxsize=256)
def _target(description: str) -> AnyTarget:
    return target_from_json(json.loads(description))


def task_of(row: sa.Row[Any]) -> Task | None:
    """None for a program so near a limit that its canonical text, which is longer, is past it."""
    try:
        task = Task(Workload.from_definition(row.name, row.definition), target_of(row))
    except WorkloadError:
        return None
    return task if task.key == row.key else None
