"""Lifecycle events, and their deliveries to webhooks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Executable, Select, bindparam, func, select

from keiki.store.database import Database
from keiki.store.schema import deliveries, events, webhooks

Row = Mapping[Any, Any]

TEAM_BYTES = 512 << 20
"""How much of each team's events is kept."""


def append_events(connection: Connection, rows: Sequence[Row]) -> None:
    """Each row also has `webhook_ids`, which are owed a delivery."""
    connection.execute(events.insert(), rows)
    if any(row["webhook_ids"] for row in rows):
        known = set(connection.execute(select(webhooks.c.id)).scalars())
        # Due at 0, so that first attempts go in order, and ahead of all retries.
        if owed := [
            {"event_id": row["id"], "webhook_id": webhook_id, "position": row["position"]}
            for row in rows
            for webhook_id in known.intersection(row["webhook_ids"])
        ]:
            connection.execute(deliveries.insert().values(due_at=0, attempts="[]"), owed)
    for team_id, end in {row["team_id"]: row["position"] for row in rows}.items():
        if end > TEAM_BYTES:
            passed = events.c.team_id == team_id, events.c.position <= end - TEAM_BYTES
            connection.execute(events.delete().where(*passed))


class EventTables:
    def __init__(self, database: Database) -> None:
        self._database = database

    def ends(self) -> dict[str, int]:
        """Each team's last position."""
        query = select(events.c.team_id, func.max(events.c.position).label("end"))
        return {row["team_id"]: row["end"] for row in self._rows(query.group_by(events.c.team_id))}

    def drop_older(self, time: float) -> None:
        with self._database.writing(durable=False) as connection:
            connection.execute(events.delete().where(events.c.time < time))

    def read(
        self,
        team_id: str,
        sandbox_id: str | None,
        kinds: Collection[str],
        *,
        newest_first: bool,
        offset: int,
        limit: int,
    ) -> Sequence[Row]:
        query = select(events.c.record)
        if sandbox_id is None:
            query = query.where(events.c.team_id == team_id)
        else:
            # The concatenation keeps SQLite from choosing the team's index, and reading all of it.
            query = query.where(events.c.sandbox_id == sandbox_id, events.c.team_id + "" == team_id)
        if kinds:
            query = query.where(events.c.kind.in_(kinds))
        order = events.c.position.desc() if newest_first else events.c.position
        return self._rows(query.order_by(order).offset(offset).limit(limit))

    def unsettled(self, webhook_id: str, limit: int) -> Sequence[Row]:
        """The deliveries that are due soonest."""
        query = _deliveries_of(webhook_id).where(deliveries.c.due_at.is_not(None))
        return self._rows(query.order_by(deliveries.c.due_at, deliveries.c.position).limit(limit))

    def history(self, webhook_id: str, before: int | None, limit: int) -> Sequence[Row]:
        """Newest first."""
        query = _deliveries_of(webhook_id)
        if before is not None:
            query = query.where(deliveries.c.position < before)
        return self._rows(query.order_by(deliveries.c.position.desc()).limit(limit))

    def note_attempts(self, webhook_id: str, rows: Sequence[Row]) -> None:
        """Each row has `event`, and the new `due_at` and `attempts`."""
        change = deliveries.update().where(
            deliveries.c.event_id == bindparam("event"), deliveries.c.webhook_id == webhook_id
        )
        with self._database.writing(durable=False) as connection:
            connection.execute(change, rows)

    def _rows(self, query: Executable) -> Sequence[Row]:
        with self._database.reading() as connection:
            return connection.execute(query).mappings().all()


def _deliveries_of(webhook_id: str) -> Select[*tuple[Any, ...]]:
    joined = select(deliveries, events.c.record).join(events)
    return joined.where(deliveries.c.webhook_id == webhook_id)
