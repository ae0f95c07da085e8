"""Every name of a result and the index that finds it, and more about jobs and studies."""

import json
from collections import defaultdict
from contextlib import suppress

import sqlalchemy as sa
from alembic import op

from db.damage import MALFORMED
from db.search_text import index_texts
from tensor_ir.canonical import digest

revision = "0006"
down_revision = "0005"

_Key = sa.String(32)
_TASKS = """
    SELECT tasks.key, target_key, tuned_as, name, CAST(definition AS TEXT), measured_at
    FROM tasks JOIN workloads ON workloads.key = workload_key
    LEFT JOIN best_schedules ON task_key = tasks.key ORDER BY tasks.key
"""
_SUBMITTED = """
    SELECT workload, CAST(result AS TEXT) FROM job_workloads JOIN jobs ON id = job_id
    WHERE result IS NOT NULL ORDER BY created_at, position
"""


def upgrade() -> None:
    op.add_column("jobs", sa.Column("name", sa.Text))
    is_repeat = sa.Column("is_repeat", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("job_events", is_repeat)
    op.add_column("job_workloads", sa.Column("aliases", sa.Text))
    op.add_column("study_trials", sa.Column("detail", sa.Text, nullable=False, server_default=""))
    figures = ["study", "device", "id", "latency_s", "created_at"]
    op.create_index("ix_study_trials_figures", "study_trials", figures)
    op.create_table(
        "study_asks",
        sa.Column("study", sa.Text, primary_key=True),
        sa.Column("device", sa.Text, primary_key=True),
        sa.Column("config_key", _Key, primary_key=True),
        sa.Column("config", sa.JSON, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    aliases = op.create_table(
        "aliases",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("task_key", _Key, sa.ForeignKey("tasks.key"), nullable=False),
        sa.Column("key", _Key, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("from_op", sa.Text, nullable=False),
        sa.Column("workload", sa.Text),
        sa.UniqueConstraint("task_key", "key", name="uq_aliases_key"),
    )
    index = op.create_table(
        "search_index",
        sa.Column("task_key", _Key, sa.ForeignKey("tasks.key"), primary_key=True),
        sa.Column("target_key", _Key, nullable=False),
        sa.Column("measured_at", sa.Double),
        sa.Column("names", sa.Text, nullable=False),
        sa.Column("details", sa.Text, nullable=False),
    )
    _fill(aliases, index)


def _fill(aliases: sa.Table, index: sa.Table) -> None:
    """Gives each task the names that it was tuned with, and those of the jobs that asked for it.

    A damaged row is passed over, so that it does not keep the database from opening.
    """
    connection, submitted = op.get_bind(), defaultdict[str, list[str]](list)
    for workload, result in connection.exec_driver_sql(_SUBMITTED):
        with suppress(*MALFORMED):
            submitted[json.loads(result)["id"]].append(workload)
    alias_rows, index_rows = list[dict[str, object]](), list[dict[str, object]]()
    for key, target, tuned_as, name, definition, moment in connection.exec_driver_sql(_TASKS):
        with suppress(*MALFORMED):
            texts = dict.fromkeys(filter(None, [tuned_as, *submitted[key]]))
            own = [(json.loads(text)["name"], "", text) for text in texts]
            if not tuned_as and name not in (known for known, *_ in own):
                own.append((name, "", None))
            words = index_texts(json.loads(definition), own)
            place = {"task_key": key, "target_key": target, "measured_at": moment and float(moment)}
            index_rows.append(place | words)
            alias_rows += [
                {"task_key": key, "key": digest(text or known)}
                | {"name": known, "from_op": "", "workload": text}
                for known, _, text in own
            ]
    op.bulk_insert(aliases, alias_rows)
    op.bulk_insert(index, index_rows)
