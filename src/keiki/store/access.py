"""Teams and keys."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import Connection, select

from keiki.store.database import Database
from keiki.store.schema import access_revision, keys, teams
from keiki.store.state import Row


class AccessTables:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._raw = database.engine.raw_connection()
        self._cursor = self._raw.cursor()

    def close(self) -> None:
        self._raw.close()

    def revision(self) -> int:
        """Asked on every request, so it goes straight to the driver. A WAL read never waits."""
        self._cursor.execute("SELECT number FROM access_revision")
        return int(self._cursor.fetchall()[0][0])

    def load(self) -> tuple[Sequence[Row], Sequence[Row]]:
        """All teams and all keys, oldest first."""
        with self._database.reading() as connection:
            return (
                connection.execute(select(teams).order_by(teams.c.created_at)).mappings().all(),
                connection.execute(select(keys).order_by(keys.c.created_at)).mappings().all(),
            )

    def add_team(self, row: Row) -> bool:
        """False if the name is taken."""
        with self._changing() as connection:
            return bool(connection.execute(teams.insert().prefix_with("OR IGNORE"), row).rowcount)

    def change_team(self, team_id: str, values: Row) -> None:
        with self._changing() as connection:
            connection.execute(teams.update().where(teams.c.id == team_id), values)

    def add_key(self, row: Row) -> None:
        with self._changing() as connection:
            connection.execute(keys.insert(), row)

    def change_key(self, key_id: str, values: Row) -> None:
        with self._changing() as connection:
            connection.execute(keys.update().where(keys.c.id == key_id), values)

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        with self._database.writing() as connection:
            yield connection
            connection.execute(access_revision.update().values(number=access_revision.c.number + 1))
