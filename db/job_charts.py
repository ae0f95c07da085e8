"""Reads what a job's charts show, in a time that hardly grows with its trials."""

import json
import math
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from db.connection import Database
from db.damage import MALFORMED, select_whole
from db.tables import job_events, trials

SAMPLED_TRIALS = 1000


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
    columns = job_events.c
    query = sa.select(columns.number, columns.kind, sa.cast(columns.data, sa.Text))
    query = query.filter_by(job_id=job_id).where(columns.number > after, columns.number < 2**31)
    with database.reading() as connection:
        events = connection.execute(query.order_by(columns.number)).all()
    curves: dict[int, list[tuple[float, float]]] = {}
    has_begun = after > 0
    for _, kind, text in events:
        with suppress(*MALFORMED):
            data = json.loads(text)
            if kind == "progress" and data["best_s"]:
                has_begun, point = True, (float(data["elapsed_s"]), float(data["best_s"]))
            elif kind == "result" and data["latency_s"] and not has_begun:
                point = 0.0, float(data["latency_s"])
            else:
                continue
            curve = curves.setdefault(int(data["position"]), [])
            if len(curve) > 1 and curve[-1][1] == curve[-2][1]:
                curve.pop()
            curve.append(point)
    # Until the search has begun, a reader starts over, since more stored results may follow.
    return {"curves": curves, "last_event": events[-1].number if events and has_begun else after}
