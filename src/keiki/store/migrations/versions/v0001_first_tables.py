"""Teams, keys, sandboxes, snapshots and logs."""

from alembic import op
from sqlalchemy import Boolean, Column, Float, ForeignKey, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "teams",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False, unique=True),
        Column("created_at", Float, nullable=False),
        Column("banned", Boolean, nullable=False),
        Column("blocked", Boolean, nullable=False),
        Column("reason", Text, nullable=False),
        Column("max_sandboxes", Integer, nullable=False),
        Column("max_memory_mib", Integer, nullable=False),
        Column("requests_per_second", Integer, nullable=False),
        Column("request_burst", Integer, nullable=False),
    )
    op.create_table(
        "keys",
        Column("id", Text, primary_key=True),
        Column("team_id", Text, ForeignKey("teams.id"), nullable=False),
        Column("name", Text, nullable=False),
        Column("digest", Text, nullable=False, unique=True),
        Column("first", Boolean, nullable=False),
        Column("policy", Text),
        Column("created_at", Float, nullable=False),
        Column("expires_at", Float),
        Column("revoked_at", Float),
    )
    op.create_table("access_revision", Column("number", Integer, nullable=False))
    op.create_table(
        "sandboxes",
        Column("id", Text, primary_key=True),
        Column("team_id", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("changed_at", Float, nullable=False),
        Column("cause", Text),
        Column("checkpoint_id", Text),
        Column("record", Text),
    )
    op.create_table(
        "snapshots",
        Column("id", Text, primary_key=True),
        Column("checkpoint_id", Text, nullable=False),
        Column("built_from", Text),
        Column("record", Text, nullable=False),
    )
    op.create_table(
        "logs",
        Column("sandbox_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("time", Float, nullable=False),
        Column("source", Text, nullable=False),
        Column("stream", Text, nullable=False),
        Column("data", LargeBinary, nullable=False),
    )
    op.execute("INSERT INTO access_revision VALUES (0)")
