"""The key by which a lookup finds the tuned ranges that its fixed sizes may lie in."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("workloads", sa.Column("range_key", sa.String(32)))
    op.create_index("ix_workloads_range", "workloads", ["range_key"])
