"""Reads what a job's charts show, in replies that do not grow with its trials."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from db.connection import Database
from db.damage import MALFORMED, select_whole
from db.tables import job_events, trials

SAMPLED_TRIALS = 1000

_events = job_events.c
_BEST_S = _events.data["best_s"].as_float()
_LAST_NUMBER = 2**31 - 1  # a damaged number that has become text sorts above it
_Level = Sequence[
    Any
]  # a workload's position, a latency, and the first and last time that it stood


def sampled_trials(database: Database, **owner: str) -> dict[str, Any]:
    """Gives the predicted and measured seconds of evenly spread trials of a `job_id` or `task_key`."""
    with database.reading() as connection:
        ids = sorted(connection.scalars(sa.select(trials.c.id).filter_by(**owner)).all())
        chosen = ids[:: max(math.ceil(len(ids) / SAMPLED_TRIALS), 1)]
        figures = trials.c.predicted_s, trials.c.latency_s
        query = sa.select(trials.c.id, *figures).where(trials.c.id.in_(chosen))
        query = query.where(figures[0] > 0, figures[1] > 0).order_by(trials.c.id)
        pairs = select_whole(connection, query, lambda row: list(row)[1:], "trial")
    return {"trials": len(ids), "sampled": len(chosen), "pairs": pairs}


def job_curves(database: Database, job_id: str, after: int) -> dict[str, Any]:
    """Gives each workload's best latency over time, from the job's events after number `after`.

    A curve has a point wherever the best changed, and one for the latest report. It starts with the
    result that was stored before the job, if there was one.
    """
    own = _events.job_id == job_id, _events.number > after, _events.number <= _LAST_NUMBER
    # SQLite stores any text, and its JSON functions would fail the whole query on a damaged one.
    is_whole = sa.func.json_valid(_events.data) if database.path else sa.true()
    has_best = sa.case((sa.and_(_events.kind == "progress", is_whole), _BEST_S)) > 0
    numbers = sa.select(_events.number).where(*own).limit(1)
    with database.reading() as connection:
        first = connection.scalar(numbers.where(has_best).order_by(_events.number))
        last = connection.scalar(numbers.order_by(_events.number.desc()))
        levels = [] if after else _stored_levels(connection, job_id, first or _LAST_NUMBER)
        levels += _searched_levels(connection, sa.and_(*own, has_best))
    curves = defaultdict[int, list[tuple[float, float]]](list)
    ends: dict[int, tuple[float, float]] = {}
    for position, latency_s, from_s, to_s in levels:
        with suppress(*MALFORMED):
            start, end = (float(from_s), float(latency_s)), (float(to_s), float(latency_s))
            curves[int(position)].append(start)
            ends[int(position)] = max(end, ends.get(int(position), end))
    return {
        "curves": {
            position: sorted({*curve, ends[position]}) for position, curve in curves.items()
        },
        # Until the search has begun, a reader starts over, since more stored results may follow.
        "last_event": last if last and (first or after) else after,
    }


def _stored_levels(connection: sa.Connection, job_id: str, up_to: int) -> list[_Level]:
    """Gives the results that a job reported before its search began, as levels at time 0."""
    query = sa.select(_events.number, _events.data).filter_by(job_id=job_id, kind="result")
    early = query.where(_events.number <= up_to)
    results = select_whole(connection, early, lambda row: dict(row.data), "job event")
    return [(r.get("position"), r["latency_s"], 0, 0) for r in results if r.get("latency_s")]


def _searched_levels(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[_Level]:
    """Has the database sum up the reports of progress, of which most repeat the best so far."""
    position = _events.data["position"].as_integer().label("position")
    elapsed_s = _events.data["elapsed_s"].as_float().label("elapsed_s")
    each = sa.select(position, _BEST_S.label("best_s"), elapsed_s).where(condition).subquery().c
    times = sa.func.min(each.elapsed_s), sa.func.max(each.elapsed_s)
    query = sa.select(each.position, each.best_s, *times).group_by(each.position, each.best_s)
    return list(connection.execute(query))
