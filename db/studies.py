"""The trials of parameter spaces that callers define and measure, by key and device."""

import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from db import tables
from db.connection import Database
from db.rows import insert_new
from search_space.canonical import digest


class StudyTrial(NamedTuple):
    device: str
    config: dict[str, Any]
    latency_s: float | None  # None for a failure


class Studies:
    def __init__(self, database: Database) -> None:
        self._database = database

    def trials(self, study: str) -> list[StudyTrial]:
        """On every device, oldest first."""
        table = tables.study_trials
        query = sa.select(table.c.device, table.c.config, table.c.latency_s).filter_by(study=study)
        with self._database.reading() as connection:
            return [StudyTrial(*row) for row in connection.execute(query.order_by(table.c.id))]

    def add(
        self, study: str, device: str, config: Mapping[str, Any], latency_s: float | None
    ) -> None:
        """A configuration that another process has recorded meanwhile keeps that first record."""
        row = {
            "study": study,
            "device": device,
            "config_key": digest(config),
            "config": dict(config),
        }
        with self._database.writing() as connection:
            measured = {"latency_s": latency_s, "created_at": time.time()}
            insert_new(connection, tables.study_trials, [row | measured])

    def define(self, definition: Mapping[str, Any]) -> str:
        """Gives its id, which is the same for the same definition."""
        text = json.dumps(definition)
        with self._database.writing() as connection:
            insert_new(connection, tables.studies, [{"id": digest(text), "definition": text}])
        return digest(text)

    def definition(self, study_id: str) -> dict[str, Any] | None:
        query = sa.select(tables.studies.c.definition).filter_by(id=study_id)
        with self._database.reading() as connection:
            text = connection.scalar(query)
        return text and dict(json.loads(text))
