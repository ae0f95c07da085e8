"""A calibration beside each roofline. One that is older gets it when its target is next tuned for."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("rooflines", sa.Column("calibration", sa.JSON(none_as_null=True)))
