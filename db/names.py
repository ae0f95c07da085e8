"""Stores every name that a task was asked for under, and finds results by those.

A task's key leaves out all names, so `q_proj` and `k_proj` share one result. An *alias* is one way in
which it was asked for: a workload with its own name, tensor names and order of inputs.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from db import search_text, tables
from db.damage import Row, require, select_whole
from tensor_ir.canonical import describe, digest
from tensor_ir.limits import ALIASES
from tensor_ir.task import Task
from tensor_ir.workload import Workload

_aliases, _index = tables.aliases, tables.search_index


class Alias(NamedTuple):
    """One of the workloads that a task was asked for as."""

    name: str
    from_op: str  # as in `Workload`
    workload: str | None  # JSON text, which keeps the inputs' order; None if only the name is known

    @staticmethod
    def of(workload: Workload) -> "Alias":
        return Alias(workload.name, workload.from_op, json.dumps(workload.to_json()))

    @property
    def key(self) -> str:
        return digest(self.workload or self.name)


def alias_key(description: Mapping[str, Any]) -> str:
    """Gives the key of the alias whose workload has this JSON."""
    return digest(json.dumps(description))


def read_alias(row: Row) -> Alias:
    alias = Alias(row.name, row.from_op, row.workload)
    require(alias.key == row.key, "its workload does not match its key")
    return alias


def aliases_of(connection: sa.Connection, task_keys: Sequence[str]) -> dict[str, list[Alias]]:
    """Gives the aliases of each of these tasks, in the order in which they were first asked for."""
    query = sa.select(_aliases).where(_aliases.c.task_key.in_(task_keys)).order_by(_aliases.c.id)
    found = defaultdict[str, list[Alias]](list)
    for key, alias in select_whole(
        connection, query, lambda r: (r.task_key, read_alias(r)), "name"
    ):
        found[key].append(alias)
    return found


def own_aliases(task: Task) -> list[Alias]:
    """Gives the aliases of a task's workload and of all that were merged into it."""
    return [Alias.of(workload) for workload in (task.workload, *task.workload.twins)]


def add_aliases(connection: sa.Connection, task: Task, added: Iterable[Alias]) -> None:
    """Stores those of the aliases that a stored task lacks, up to the limit, and indexes them."""
    known = {alias.key: alias for alias in aliases_of(connection, [task.key])[task.key]}
    changed: dict[str, Alias] = {}
    for alias in added:
        old = known.get(alias.key)
        if (alias.from_op and not old.from_op) if old else len(known) < ALIASES:
            known[alias.key] = changed[alias.key] = alias
            if old:
                own = sa.update(_aliases).filter_by(task_key=task.key, key=alias.key)
                connection.execute(own.values(from_op=alias.from_op))
                continue
            identity = {"task_key": task.key, "key": alias.key}
            connection.execute(sa.delete(_aliases).filter_by(**identity))  # a damaged one
            connection.execute(sa.insert(_aliases), identity | alias._asdict())
    if changed or not connection.scalar(sa.select(_index.c.task_key).filter_by(task_key=task.key)):
        texts = search_text.index_texts(describe(task.workload.program), known.values())
        connection.execute(sa.delete(_index).filter_by(task_key=task.key))
        identity = {"task_key": task.key, "target_key": task.target.key}
        connection.execute(sa.insert(_index), identity | texts)
        index_result(connection, task.key)


def index_result(connection: sa.Connection, task_key: str) -> None:
    """Brings the search index up to date after a task's result was stored or dropped."""
    measured_at = sa.select(tables.best_schedules.c.measured_at).filter_by(task_key=task_key)
    own = sa.update(_index).filter_by(task_key=task_key)
    connection.execute(own.values(measured_at=measured_at.scalar_subquery()))


def matching(name: str, query: str, target_key: str) -> sa.Select[Any]:
    """Gives a query for the key of each result that a search finds.

    `name` is a part of any of its names or of its op, and each word of `query` a part of anything.
    """
    found = sa.select(_index.c.task_key).where(_index.c.measured_at.is_not(None))
    if target_key:
        found = found.filter_by(target_key=target_key)
    if name:
        found = found.where(_index.c.names.contains(search_text.folded(name), autoescape=True))
    for term in search_text.terms(query):
        in_names = _index.c.names.contains(term.in_names, autoescape=True)
        found = found.where(in_names | _index.c.details.contains(term.in_details, autoescape=True))
    return found
