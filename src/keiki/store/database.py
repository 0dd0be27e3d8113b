"""Opening, migrating and transactions."""

import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.exc import DatabaseError

from keiki.errors import HostError

_SYNC_AFTER_SECONDS = 1

_log = logging.getLogger(__name__)


class Database:
    """Several processes may have it open: the daemon, and the commands for keys and teams."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / "keiki.db"
        self._due_sync: threading.Timer | None = None
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its side files the mode of this one. `mknod` opens no descriptor,
            # whose closing would drop the locks of any other connection in this process.
            os.mknod(self.path, 0o600)
        except FileExistsError:
            pass
        except OSError as error:
            raise HostError(f"Cannot create {self.path}: {error.strerror}") from error
        self.engine = create_engine(
            URL.create("sqlite", database=str(self.path)),
            isolation_level="AUTOCOMMIT",
            connect_args={"timeout": 30},
            hide_parameters=True,
        )
        event.listen(self.engine, "connect", _configure)
        self._migrate()

    def close(self) -> None:
        if due := self._due_sync:
            due.cancel()
        self.engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[Connection]:
        """A write that is not `durable` survives the process, but maybe not the host."""
        sync = f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}"
        with self._transaction(sync, "BEGIN IMMEDIATE") as connection:
            yield connection

    def sync_soon(self) -> None:
        """Put what has been written on the disk within about a second. No writer waits for that."""
        if not self._due_sync:
            self._due_sync = due = threading.Timer(_SYNC_AFTER_SECONDS, self._sync)
            due.daemon = True
            due.start()

    def _sync(self) -> None:
        self._due_sync = None
        try:
            # SQLite holds no lock on its log, so closing this drops none.
            with open(f"{self.path}-wal", "rb") as log:
                os.fdatasync(log)
        except OSError as error:
            _log.warning("Cannot sync %s: %s", self.path, error)

    @contextmanager
    def _transaction(self, *opening: str) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                for statement in opening:
                    connection.exec_driver_sql(statement)
                try:
                    yield connection
                    connection.exec_driver_sql("COMMIT")
                finally:
                    connection.connection.rollback()
        except DatabaseError as error:
            raise HostError(f"Cannot use {self.path}: {error.orig}") from error

    def _migrate(self) -> None:
        # Importing alembic takes longer than most commands run.
        from alembic import command, config, util

        settings = config.Config()
        settings.set_main_option("script_location", "keiki.store:migrations")
        with self.writing() as settings.attributes["connection"]:
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                raise HostError(
                    f"{self.path} was written by a newer Keiki ({error})", hint="Upgrade Keiki."
                ) from error


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA foreign_keys=ON")
