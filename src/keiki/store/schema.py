"""The tables as the newest migration leaves them. A `record` is the core's own JSON."""

from sqlalchemy import (
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()

teams = Table(
    "teams",
    metadata,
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

keys = Table(
    "keys",
    metadata,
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

# One row, raised by every change to teams or keys, so that a cache can tell that it is stale.
access_revision = Table("access_revision", metadata, Column("number", Integer, nullable=False))

sandboxes = Table(
    "sandboxes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("team_id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("changed_at", Float, nullable=False),
    Column("cause", Text),
    Column("checkpoint_id", Text),
    Column("record", Text),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", Text, primary_key=True),
    Column("checkpoint_id", Text, nullable=False),
    Column("built_from", Text),
    Column("record", Text, nullable=False),
)

template_records = Table(
    "template_records",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("record", Text, nullable=False),
)

logs = Table(
    "logs",
    metadata,
    Column("sandbox_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("time", Float, nullable=False),
    Column("source", Text, nullable=False),
    Column("stream", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

# Small things that belong to a team. The daemon holds them all in memory.
webhooks, volumes, secrets = (
    Table(name, metadata, Column("id", Text, primary_key=True), Column("record", Text))
    for name in ("webhooks", "volumes", "secrets")
)

# `position` is the size of all the team's events up to this one.
events = Table(
    "events",
    metadata,
    Column("id", Text, primary_key=True),
    Column("team_id", Text, nullable=False),
    Column("position", Integer, nullable=False),
    Column("sandbox_id", Text, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("time", Float, nullable=False, index=True),
    Column("record", Text, nullable=False),
    Index("ix_events_team", "team_id", "position"),
)

# One event on its way to one webhook. `due_at` is null once nothing more will be tried.
deliveries = Table(
    "deliveries",
    metadata,
    Column("event_id", Text, ForeignKey("events.id", ondelete="CASCADE"), primary_key=True),
    Column("webhook_id", Text, ForeignKey("webhooks.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, nullable=False),
    Column("due_at", Float),
    Column("attempts", Text, nullable=False),
    Index("ix_deliveries_due", "webhook_id", "due_at", "position"),
    Index("ix_deliveries_order", "webhook_id", "position"),
)
