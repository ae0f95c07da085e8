"""Stores studies: searches over parameter spaces that callers define and measure."""

import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from db import tables
from db.connection import Database
from db.damage import Row, damaged_error, require, select_whole
from db.rows import insert_new
from tensor_ir.canonical import digest

Config = dict[str, Any]

_trials, _asks = tables.study_trials, tables.study_asks
_IDS_AT_ONCE = 5000  # in one query


class StudyTrial(NamedTuple):
    """One configuration, with the latency that it had on one device."""

    device: str
    config: Config
    latency_s: float | None  # None for a failure


class Result(NamedTuple):
    """What a caller tells of one configuration."""

    config: Mapping[str, Any]
    latency_s: float | None
    detail: str = ""  # why it failed


class Overview(NamedTuple):
    """One line of a list of studies: the trials under one key on one device."""

    key: str
    device: str
    trials: int
    failures: int
    best_s: float | None
    last_at: float


def read_study_trial(row: Row) -> StudyTrial:
    require(digest(row.config) == row.config_key, "its configuration does not match its key")
    require(row.latency_s is None or row.latency_s > 0, "its latency is not positive")
    return StudyTrial(row.device, row.config, row.latency_s)


def read_study(row: Row) -> dict[str, Any]:
    require(digest(row.definition) == row.id, "its definition does not match its id")
    return dict(json.loads(row.definition))


def _storable(text: str) -> str:
    """Replaces what a database's text cannot hold: NUL, and half a surrogate pair."""
    return text.replace("\0", " ").encode(errors="replace").decode()


class Studies:
    """The store of studies.

    Trials are stored under the caller's key for the study, and a device. A study that is defined
    over REST also has its definition stored, under an id.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def trials(self, study: str) -> list[StudyTrial]:
        """Gives the trials under this key on every device, oldest first."""
        return list(self.trials_after(study, 0).values())

    def trials_after(self, study: str, after: int) -> dict[int, StudyTrial]:
        """Gives, by their ids, those of the same trials whose id is above `after`."""
        query = sa.select(_trials).filter_by(study=study).where(_trials.c.id > after)
        with self._database.reading() as connection:
            found = select_whole(
                connection,
                query.order_by(_trials.c.id),
                lambda row: (row.id, read_study_trial(row)),
                "trial of a study",
            )
        return dict(found)

    def latencies(self, study: str, device: str) -> dict[int, float | None]:
        """Gives the latency of each trial on one device by its id, oldest first, and reads no more."""
        latency = _trials.c.latency_s
        query = sa.select(_trials.c.id, latency).order_by(_trials.c.id)
        query = query.filter_by(study=study, device=device)
        query = query.where(latency.is_(None) | ((latency > 0) & (latency < sys.float_info.max)))
        with self._database.reading() as connection:
            return dict(connection.execute(query).all())

    def results(self, ids: Sequence[int]) -> dict[int, Result]:
        """Gives these trials by their ids, oldest first, without any that is damaged."""

        def read(row: Row) -> tuple[int, Result]:
            _, config, latency_s = read_study_trial(row)
            return row.id, Result(config, latency_s, row.detail)

        found: dict[int, Result] = {}
        query, ordered = sa.select(_trials).order_by(_trials.c.id), sorted(ids)
        with self._database.reading() as connection:
            for start in range(0, len(ordered), _IDS_AT_ONCE):
                part = query.where(_trials.c.id.in_(ordered[start : start + _IDS_AT_ONCE]))
                found.update(select_whole(connection, part, read, "trial of a study"))
        return found

    def overviews(self) -> list[Overview]:
        """Gives each study that has trials on a device."""
        count, latency = sa.func.count(), _trials.c.latency_s
        figures = count, count - sa.func.count(latency), sa.func.min(latency)
        owner, last_at = (_trials.c.study, _trials.c.device), sa.func.max(_trials.c.created_at)
        query: sa.Select[Any] = sa.select(*[*owner, *figures, last_at]).group_by(*owner)
        with self._database.reading() as connection:
            return select_whole(connection, query, Overview._make, "study")

    def add(
        self, study: str, device: str, config: Mapping[str, Any], latency_s: float | None
    ) -> None:
        """Stores one result. A configuration that is already stored keeps its first record."""
        self.add_all(study, device, [Result(config, latency_s)])

    def add_all(self, study: str, device: str, results: Iterable[Result]) -> None:
        """Stores the results in one transaction. They replace records that are damaged."""
        owner = {"study": study, "device": device}
        rows = [
            owner | {"config_key": digest(config), "config": dict(config), "latency_s": latency_s}
            | {"detail": _storable(detail), "created_at": time.time()}
            for config, latency_s, detail in results
        ]  # fmt: skip
        keys = [row["config_key"] for row in rows]
        earlier = sa.select(_trials).filter_by(**owner).where(_trials.c.config_key.in_(keys))
        damaged: list[Row] = []
        with self._database.writing() as connection:
            select_whole(connection, earlier, read_study_trial, "trial of a study", damaged=damaged)
            for row in damaged:
                connection.execute(sa.delete(_trials).filter_by(id=row.id))
            insert_new(connection, _trials, rows)
            asked = sa.delete(_asks).filter_by(**owner)
            connection.execute(asked.where(_asks.c.config_key.in_(keys)))

    def asked(self, study: str, device: str, is_held: bool) -> list[Config]:
        """Gives what was asked for and not told: that which a caller still holds, or the rest."""
        holds = _asks.c.expires_at > self._database.now
        query = sa.select(_asks.c.config).filter_by(study=study, device=device)
        query = query.where(holds if is_held else ~holds).order_by(_asks.c.expires_at)
        with self._database.reading() as connection:
            return select_whole(connection, query, lambda row: dict(row.config), "ask of a study")

    def hold(
        self, study: str, device: str, configs: Sequence[Config], hold_s: float
    ) -> list[Config]:
        """Reserves configurations for one caller, and gives those that no other has or has told."""
        owner, wanted = {"study": study, "device": device}, {digest(c): c for c in configs}
        told, asked = (
            sa.select(table.c.config_key).filter_by(**owner).where(table.c.config_key.in_(wanted))
            for table in (_trials, _asks)
        )
        with self._database.writing() as connection:
            now = connection.execute(sa.select(self._database.now)).scalar_one()
            for key in set(connection.scalars(told.union(asked.where(_asks.c.expires_at > now)))):
                del wanted[key]
            expired = sa.delete(_asks).filter_by(**owner).where(_asks.c.config_key.in_(wanted))
            connection.execute(expired)
            held = owner | {"expires_at": now + hold_s}
            rows = [held | {"config_key": key, "config": c} for key, c in wanted.items()]
            insert_new(connection, _asks, rows)
        return list(wanted.values())

    def release(self, study: str, device: str, configs: Sequence[Config]) -> None:
        """Lets the next caller have configurations that were asked for and will not be told."""
        own = sa.update(_asks).filter_by(study=study, device=device)
        own = own.where(_asks.c.config_key.in_([digest(config) for config in configs]))
        with self._database.writing() as connection:
            connection.execute(own.values(expires_at=0))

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
