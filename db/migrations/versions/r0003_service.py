"""What the service needs: events, receipts, workers, tokens, studies, and indices for large stores."""

import math

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_Key = sa.String(32)


def upgrade() -> None:
    _size_workloads()
    op.add_column("trials", sa.Column("predicted_s", sa.Double))
    op.drop_index("ix_trials_job_id", "trials")
    op.create_index("ix_trials_job", "trials", ["job_id", "id"])
    op.create_index("ix_best_schedules_latest", "best_schedules", ["measured_at", "task_key"])
    for table, column in (
        ("jobs", sa.Column("request_key", _Key)),
        ("jobs", sa.Column("deaths", sa.Integer, nullable=False, server_default="0")),
        ("jobs", sa.Column("spent_s", sa.Double, nullable=False, server_default="0")),
        ("jobs", sa.Column("is_cancelling", sa.Boolean, nullable=False, server_default=sa.false())),
        ("job_workloads", sa.Column("count", sa.Integer, nullable=False, server_default="1")),
    ):
        op.add_column(table, column)
    op.create_index("ix_jobs_request_key", "jobs", ["request_key"])
    op.create_index("ix_jobs_latest", "jobs", ["created_at", "id"])
    op.create_table(
        "job_events",
        sa.Column("job_id", _Key, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("data", sa.JSON, nullable=False),
    )
    op.create_table(
        "job_receipts",
        sa.Column("key", _Key, primary_key=True),
        sa.Column("request_key", _Key, nullable=False),
        sa.Column("job_id", _Key, sa.ForeignKey("jobs.id"), nullable=False, index=True),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.String(255), primary_key=True),
        sa.Column("target", sa.JSON, nullable=False),
        sa.Column("job_id", _Key),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("id", _Key, primary_key=True),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("scope", sa.String(16), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
    )
    op.create_table(
        "studies",
        sa.Column("id", _Key, primary_key=True),
        sa.Column("definition", sa.Text, nullable=False),
    )
    properties = op.create_table(
        "properties",
        sa.Column("name", sa.String(32), primary_key=True),
        sa.Column("value", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(properties, [{"name": "changes", "value": 0}])


def _size_workloads() -> None:
    op.add_column("workloads", sa.Column("size", sa.Double))
    op.drop_index("ix_workloads_family_key", "workloads")
    op.create_index("ix_workloads_family", "workloads", ["family_key", "size"])
    table = sa.table(
        "workloads", sa.column("key"), sa.column("definition", sa.JSON), sa.column("size")
    )
    connection = op.get_bind()
    for key, definition in connection.execute(sa.select(table.c.key, table.c.definition)).all():
        size = sum(math.log2(n) for _, shape, *_ in definition["inputs"] for n in shape)
        connection.execute(sa.update(table).filter_by(key=key).values(size=size))
