"""A table of JSON records by ID."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.dialects.sqlite import insert

from keiki.store import schema
from keiki.store.database import Database


class RecordTable:
    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._table = schema.metadata.tables[name]

    def load(self) -> Sequence[str]:
        with self._database.reading() as connection:
            return connection.execute(select(self._table.c.record)).scalars().all()

    def put(self, record_id: str, record: str) -> None:
        # Not OR REPLACE, which would delete the rows that refer to this one.
        row = insert(self._table).values(id=record_id, record=record)
        with self._database.writing() as connection:
            connection.execute(row.on_conflict_do_update(["id"], set_={"record": record}))

    def delete(self, record_id: str) -> None:
        with self._database.writing() as connection:
            connection.execute(self._table.delete().where(self._table.c.id == record_id))
