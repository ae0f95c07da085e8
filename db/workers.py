"""Lists the workers that runners have seen lately, so the service never has to ask a cluster."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from db.connection import Database
from db.damage import Row, passing_over_damaged_pages, select_whole
from db.tables import workers
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import target_from_json


class SeenWorker(NamedTuple):
    """A worker with its hardware, and the job that is running on that hardware, if any."""

    name: str
    target: BaseTarget
    job_id: str | None = None


def announce(
    database: Database, seen: Sequence[SeenWorker], gone: Iterable[str], lasting_s: float
) -> None:
    """Lists the `seen` workers for `lasting_s`, and drops those that are `gone` or have expired."""
    is_replaced = workers.c.name.in_([*gone, *(worker.name for worker in seen)])
    with database.writing() as connection:
        connection.execute(
            sa.delete(workers).where(is_replaced | (workers.c.expires_at < database.now))
        )
        for name, target, job_id in seen:
            row = {"name": name, "target": target.to_json(), "job_id": job_id}
            connection.execute(
                sa.insert(workers).values(**row, expires_at=database.now + lasting_s)
            )


def live_workers(database: Database) -> list[SeenWorker]:
    """Gives the workers whose announcement has not expired, ordered by name."""
    query = sa.select(workers).where(workers.c.expires_at >= database.now).order_by(workers.c.name)
    with passing_over_damaged_pages(), database.reading() as connection:
        return select_whole(connection, query, _worker, "worker")
    return []


def _worker(row: Row) -> SeenWorker:
    return SeenWorker(row.name, target_from_json(row.target), row.job_id)
