"""Templates, their builds, logs and layers, and images."""

from collections.abc import Sequence

from sqlalchemy import select

from keiki.store.database import Database
from keiki.store.schema import template_records as records

Change = tuple[str, str, str | None]
"""A kind, an ID, and the new record or None to delete it."""


class TemplateTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def load(self, kinds: Sequence[str]) -> list[tuple[str, str, str]]:
        with self._database.reading() as connection:
            rows = connection.execute(select(records).where(records.c.kind.in_(kinds)))
            return [(row.kind, row.id, row.record) for row in rows]

    def read(self, kind: str, record_id: str) -> str | None:
        query = select(records.c.record).filter_by(kind=kind, id=record_id)
        with self._database.reading() as connection:
            record: str | None = connection.scalar(query)
            return record

    def apply(self, changes: Sequence[Change]) -> None:
        with self._database.writing() as connection:
            for kind, record_id, record in changes:
                if record is None:
                    connection.execute(records.delete().filter_by(kind=kind, id=record_id))
                else:
                    row = {"kind": kind, "id": record_id, "record": record}
                    connection.execute(records.insert().prefix_with("OR REPLACE"), row)
