"""Reads what a job's charts show, in replies that do not grow with its trials."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import sqlalchemy as sa

from db.connection import Database
from db.damage import Row, select_whole
from db.tables import job_events, trials

SAMPLED_TRIALS = 1000


class _Step(NamedTuple):
    """An event that has a latency: a report of progress, or with no `elapsed_s`, a result."""

    number: int
    position: int
    latency_s: float
    elapsed_s: float | None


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

    A curve has a point wherever the best changed. It starts with the result that was stored before
    the job, if there was one.
    """
    events = job_events.c
    query = sa.select(events.number, events.data).filter_by(job_id=job_id, is_repeat=False)
    query = query.where(events.number > after).order_by(events.number)
    with database.reading() as connection:
        steps = select_whole(connection, query, _step, "job event")
    curves = defaultdict[int, list[tuple[float, float]]](list)
    last_event = (
        after  # it stays 0 until the search has begun, since more stored results may follow
    )
    for step in filter(None, steps):
        if step.elapsed_s is not None:
            last_event = step.number
        elif last_event:
            continue
        curve = curves[step.position]
        if not curve or curve[-1][1] != step.latency_s:
            curve.append((step.elapsed_s or 0, step.latency_s))
    return {"curves": curves, "last_event": last_event}


def _step(row: Row) -> _Step | None:
    data = row.data
    if not (latency_s := data.get("best_s") or data.get("latency_s")):
        return None
    elapsed_s = float(data["elapsed_s"]) if "best_s" in data else None
    return _Step(row.number, int(data["position"]), float(latency_s), elapsed_s)
