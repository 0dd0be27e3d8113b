"""Programs that reserve space, or map their files, work on a volume."""

from tests.client import postgres_files
from tests.e2b.support import output

POSTGRES = """
set -e; PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
initdb --no-sync -A trust /data/db > /dev/null
pg_ctl -sD /data/db -l /data/log -o '-k /tmp' start
psql -qAth /tmp postgres -c 'create table t as select generate_series(1, 200000)' -c checkpoint
pg_ctl -sD /data/db -l /data/log -m immediate restart
psql -qAth /tmp postgres -c 'select count(*) from t'
"""
SQLITE = """
import sqlite3
db = sqlite3.connect("/data/db")
db.executescript("pragma journal_mode=wal; create table t as select randomblob(1 << 22) as b")
print(*sqlite3.connect("/data/db").execute("select length(b) from t").fetchone())
"""


def test_postgresql(mounted):
    with postgres_files.ensure().open("rb") as tar:
        mounted.files.write("/tmp/files.tar", tar)
    mounted.commands.run("tar -C / -xf /tmp/files.tar", user="root")
    assert int(output(mounted, POSTGRES)) == 200_000


def test_sqlite(mounted):
    mounted.files.write("program.py", SQLITE)
    assert int(output(mounted, "python3 program.py")) == 1 << 22


def test_pip(mounted):
    script = "python3 -m venv /data/venv && /data/venv/bin/pip --version"
    assert "from /data/venv/" in output(mounted, script)
