"""Stores studies: searches over parameter spaces that callers define and measure."""

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from db import tables
from db.connection import Database
from db.damage import Row, damaged_error, require, select_whole
from db.rows import insert_new
from tensor_ir.canonical import digest


class StudyTrial(NamedTuple):
    """One configuration, with the latency that it had on one device."""

    device: str
    config: dict[str, Any]
    latency_s: float | None  # None for a failure


def read_study_trial(row: Row) -> StudyTrial:
    require(digest(row.config) == row.config_key, "its configuration does not match its key")
    require(row.latency_s is None or row.latency_s > 0, "its latency is not positive")
    return StudyTrial(row.device, row.config, row.latency_s)


def read_study(row: Row) -> dict[str, Any]:
    require(digest(row.definition) == row.id, "its definition does not match its id")
    return dict(json.loads(row.definition))


class Studies:
    """The store of studies.

    Trials are stored under the caller's key for the study, and a device. A study that is defined
    over REST also has its definition stored, under an id.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def trials(self, study: str) -> list[StudyTrial]:
        """Gives the trials under this key on every device, oldest first."""
        table = tables.study_trials
        query = sa.select(table).filter_by(study=study).order_by(table.c.id)
        with self._database.reading() as connection:
            return select_whole(connection, query, read_study_trial, "trial of a study")

    def add(
        self, study: str, device: str, config: Mapping[str, Any], latency_s: float | None
    ) -> None:
        """Stores one result. A configuration that is already stored keeps its first record."""
        self.add_all(study, device, [(config, latency_s)])

    def add_all(
        self, study: str, device: str, results: Iterable[tuple[Mapping[str, Any], float | None]]
    ) -> None:
        """Stores the results in one transaction. They replace records that are damaged."""
        table, owner = tables.study_trials, {"study": study, "device": device}
        rows = [
            owner | {"config_key": digest(config), "config": dict(config)}
            | {"latency_s": latency_s, "created_at": time.time()}
            for config, latency_s in results
        ]  # fmt: skip
        keys = [row["config_key"] for row in rows]
        earlier = sa.select(table).filter_by(**owner).where(table.c.config_key.in_(keys))
        damaged: list[Row] = []
        with self._database.writing() as connection:
            select_whole(connection, earlier, read_study_trial, "trial of a study", damaged=damaged)
            for row in damaged:
                connection.execute(sa.delete(table).filter_by(id=row.id))
            insert_new(connection, table, rows)

    def define(self, definition: Mapping[str, Any]) -> str:
        """Stores a study's definition and gives its id, which is the same for equal definitions."""
        text, table = json.dumps(definition), tables.studies
        damaged = sa.delete(table).filter_by(id=digest(text)).where(table.c.definition != text)
        with self._database.writing() as connection:
            connection.execute(damaged)
            insert_new(connection, table, [{"id": digest(text), "definition": text}])
        return digest(text)

    def definition(self, study_id: str) -> dict[str, Any] | None:
        query = sa.select(tables.studies).filter_by(id=study_id)
        damaged: list[Row] = []
        with self._database.reading() as connection:
            found = select_whole(connection, query, read_study, "study", damaged=damaged)
            if damaged:
                raise damaged_error(connection, f"study {study_id}")
        return found[0] if found else None
