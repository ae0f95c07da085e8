"""Frees space. It never drops a best schedule, or anything of a job that has not ended."""

from typing import NamedTuple

import sqlalchemy as sa

from codegen import GENERATOR_VERSION
from db import tables
from db.connection import Database
from db.jobs import ACTIVE

_DAY_S = 86400


class Pruning(NamedTuple):
    """What to drop. The defaults drop nothing."""

    jobs_older_than_days: float | None = None  # their trials stay
    stale: bool = False  # the trials of older generators
    keep_trials: int | None = None  # the fastest so many of each task


def count_rows(database: Database) -> dict[str, int]:
    """Counts the rows of the main tables, under the names that users see."""
    counted = {
        "schedules": tables.best_schedules, "trials": tables.trials, "jobs": tables.jobs,
        "targets": tables.targets, "study trials": tables.study_trials,
    }  # fmt: skip
    with database.reading() as connection:
        count = sa.select(sa.func.count()).select_from
        return {name: connection.scalar(count(table)) or 0 for name, table in counted.items()}


def prune(database: Database, what: Pruning, is_dry_run: bool) -> dict[str, int]:
    """Drops old jobs and spare trials, and gives how many of each. A dry run only counts them."""
    jobs, trials = tables.jobs, tables.trials
    is_old: sa.ColumnElement[bool] = sa.false()
    if what.jobs_older_than_days is not None:
        is_old = jobs.c.finished_at < database.now - what.jobs_older_than_days * _DAY_S
    is_spare: sa.ColumnElement[bool] = sa.false()
    if what.stale:
        is_spare |= trials.c.generator_version < GENERATOR_VERSION
    if what.keep_trials is not None:
        order = trials.c.generator_version.desc(), trials.c.latency_s.nulls_last(), trials.c.id
        rank = sa.func.row_number().over(partition_by=trials.c.task_key, order_by=order)
        ranked = sa.select(trials.c.id, rank.label("rank")).subquery()
        is_spare |= trials.c.id.in_(sa.select(ranked.c.id).where(ranked.c.rank > what.keep_trials))
    ended = sa.select(jobs.c.id).where(jobs.c.state.not_in(ACTIVE))
    is_spare &= trials.c.job_id.is_(None) | trials.c.job_id.in_(ended)
    with database.reading() if is_dry_run else database.writing() as connection:
        old = list(connection.scalars(sa.select(jobs.c.id).where(is_old)))
        spare = (
            connection.scalar(sa.select(sa.func.count()).select_from(trials).where(is_spare)) or 0
        )
        if not is_dry_run:
            connection.execute(sa.delete(trials).where(is_spare))
            for job_id in old:
                connection.execute(sa.update(trials).filter_by(job_id=job_id).values(job_id=None))
                for table in (tables.job_events, tables.job_receipts, tables.job_workloads):
                    connection.execute(sa.delete(table).filter_by(job_id=job_id))
                connection.execute(sa.delete(jobs).filter_by(id=job_id))
    if database.path and not is_dry_run and (old or spare):
        database.maintain("VACUUM")
    return {"jobs": len(old), "trials": spare}
