"""Sandboxes, snapshots and logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Table, bindparam, func, select

from keiki.store.database import Database
from keiki.store.events import append_events
from keiki.store.schema import logs, sandboxes, snapshots

Row = Mapping[Any, Any]


@dataclass
class Batch:
    """Changes for one transaction. A row of None deletes; a sandbox takes its log with it."""

    sandboxes: dict[str, Row | None] = field(default_factory=dict)
    snapshots: dict[str, Row | None] = field(default_factory=dict)
    logs: list[Row] = field(default_factory=list)
    log_floors: dict[str, int] = field(default_factory=dict)
    """By sandbox, the position up to which its log is dropped."""
    events: list[Row] = field(default_factory=list)
    durable: bool = False

    def __bool__(self) -> bool:
        return bool(self.sandboxes or self.snapshots or self.logs or self.events)


class StateTables:
    def __init__(self, database: Database) -> None:
        self._database = database

    def load(self) -> tuple[Sequence[Row], Sequence[Row]]:
        """All sandboxes, least recently changed first and each with `log_end`; all snapshots."""
        log_end = select(func.coalesce(func.max(logs.c.position), 0))
        log_end = log_end.where(logs.c.sandbox_id == sandboxes.c.id)
        query = select(sandboxes, log_end.scalar_subquery().label("log_end"))
        with self._database.reading() as connection:
            return (
                connection.execute(query.order_by(sandboxes.c.changed_at)).mappings().all(),
                connection.execute(select(snapshots)).mappings().all(),
            )

    def read_log(self, sandbox_id: str, after: int) -> Sequence[Row]:
        query = select(logs).where(logs.c.sandbox_id == sandbox_id, logs.c.position > after)
        with self._database.reading() as connection:
            return connection.execute(query.order_by(logs.c.position)).mappings().all()

    def apply(self, batch: Batch) -> None:
        of_sandbox = logs.delete().where(logs.c.sandbox_id == bindparam("owner"))
        floors = [{"owner": owner, "floor": floor} for owner, floor in batch.log_floors.items()]
        gone = [{"owner": owner} for owner, row in batch.sandboxes.items() if row is None]
        with self._database.writing(durable=batch.durable) as connection:
            _put(connection, sandboxes, batch.sandboxes)
            _put(connection, snapshots, batch.snapshots)
            if batch.events:
                append_events(connection, batch.events)
            if batch.logs:
                connection.execute(logs.insert().prefix_with("OR REPLACE"), batch.logs)
            if floors:
                connection.execute(of_sandbox.where(logs.c.position <= bindparam("floor")), floors)
            if gone:
                connection.execute(of_sandbox, gone)
        if batch.sandboxes and not batch.durable:
            # The kernel takes half a minute, and a sandbox with no record is lost without a word.
            self._database.sync_soon()


def _put(connection: Connection, table: Table, changes: Mapping[str, Row | None]) -> None:
    if rows := [row for row in changes.values() if row is not None]:
        connection.execute(table.insert().prefix_with("OR REPLACE"), rows)
    if gone := [{"gone": key} for key, row in changes.items() if row is None]:
        connection.execute(table.delete().where(table.c.id == bindparam("gone")), gone)
