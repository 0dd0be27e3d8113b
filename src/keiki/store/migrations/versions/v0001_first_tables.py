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
        Column("max_volume_mib", Integer, nullable=False),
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
        "template_records",
        Column("kind", Text, primary_key=True),
        Column("id", Text, primary_key=True),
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
    for name in "webhooks", "volumes", "secrets":
        op.create_table(name, Column("id", Text, primary_key=True), Column("record", Text))
    op.create_table(
        "events",
        Column("id", Text, primary_key=True),
        Column("team_id", Text, nullable=False),
        Column("position", Integer, nullable=False),
        Column("sandbox_id", Text, nullable=False, index=True),
        Column("kind", Text, nullable=False),
        Column("time", Float, nullable=False, index=True),
        Column("record", Text, nullable=False),
    )
    op.create_index("ix_events_team", "events", ["team_id", "position"])
    op.create_table(
        "deliveries",
        Column("event_id", Text, ForeignKey("events.id", ondelete="CASCADE"), primary_key=True),
        Column("webhook_id", Text, ForeignKey("webhooks.id", ondelete="CASCADE"), primary_key=True),
        Column("position", Integer, nullable=False),
        Column("due_at", Float),
        Column("attempts", Text, nullable=False),
    )
    op.create_index("ix_deliveries_due", "deliveries", ["webhook_id", "due_at", "position"])
    op.create_index("ix_deliveries_order", "deliveries", ["webhook_id", "position"])
    op.execute("INSERT INTO access_revision VALUES (0)")
