"""The database, and the journal and logs on top of it."""

import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from keiki.core import history
from keiki.core.history import History, Log
from keiki.core.journal import LOG_BYTES, Journal
from keiki.core.tasks import Tasks
from keiki.errors import HostError
from keiki.store import Database, StateTables, schema


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path)) as database:
        yield database


@pytest.fixture
async def journal(database):
    journal = Journal(StateTables(database), Tasks())
    yield journal
    await journal.close()


def read(log, offset=0, source=None, limit=100_000, newest_first=False):
    return log.read(offset, source, None, None, limit, newest_first)


def test_the_migrations_give_the_declared_schema(database):
    with database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_only_the_owner_can_read_the_database(database):
    assert {path.stat().st_mode & 0o777 for path in database.path.parent.iterdir()} == {0o600}


def test_a_newer_database_is_refused(database, tmp_path):
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(HostError, match="newer Keiki"):
        Database(tmp_path)


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "keiki.db").write_text("not a database" * 100)
    with pytest.raises(HostError, match=r"keiki\.db: file is not a database"):
        Database(tmp_path)


async def test_a_failed_write_is_reported_and_goes_out_with_the_next(database, journal):
    with closing(sqlite3.connect(database.path)) as other:
        other.execute("ALTER TABLE sandboxes RENAME TO away")
        journal.put_ended("one", "team", "why")
        with pytest.raises(HostError):
            await journal.commit()
        other.execute("ALTER TABLE away RENAME TO sandboxes")
    await journal.commit()
    assert [row["cause"] for row in StateTables(database).load()[0]] == ["why"]


async def test_a_log_is_followed_by_offset(journal):
    log = Log(journal, "one", "team")
    log.event("first")
    log.append("exec", "stdout", "é".encode()[:1])
    log.append("exec", "stdout", "é".encode()[1:])
    page = await read(log, limit=1)
    assert [record.text for record in page.records] == ["first"]
    page = await read(log, page.next_offset)
    assert "".join(record.text for record in page.records) == "é"
    log.event("last")
    assert [r.text for r in (await read(log, page.next_offset)).records] == ["last"]
    newest = await read(log, source="sandbox", limit=1, newest_first=True)
    assert [record.text for record in newest.records] == ["last"]
    assert (await read(log, 10**30)).records == []


async def test_a_flood_leaves_only_its_tail(journal):
    log = Log(journal, "one", "team")
    for number in range(300):
        log.append("exec", "stdout", b"%09d" % number * 2000)
        if number % 70 == 0:
            await journal.commit()
    records = (await read(log)).records
    assert 0.9 * LOG_BYTES < sum(len(record.text) for record in records) < 1.1 * LOG_BYTES
    assert records[-1].text.endswith("299")
    assert len((await read(log, None)).records) == 4


async def test_the_oldest_ended_sandboxes_are_forgotten(database, journal, monkeypatch):
    monkeypatch.setattr(history, "MAX_ENDED", 2)
    past = History(journal)
    for name in "abc":
        past.close_log(Log(journal, name, "team"), f"cause {name}")
    await journal.commit()
    tables = StateTables(database)
    assert [row["id"] for row in tables.load()[0]] == ["b", "c"]
    assert tables.read_log("a", 0) == []
    assert [past.not_found(name, "team").cause for name in "ab"] == [None, "cause b"]
    assert past.not_found("b", "other team").cause is None
