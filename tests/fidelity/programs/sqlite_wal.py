"""Always has a write transaction open, which another process must not see or get past."""

import sqlite3
import subprocess
import sys
from contextlib import closing

from dialogue import answer

OTHER_PROCESS = """
import sqlite3
db = sqlite3.connect("words.db", timeout=0, isolation_level=None)
assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
print(*(word for word, in db.execute("select word from words")))
try:
    db.execute("begin immediate")
except sqlite3.OperationalError:
    print("locked")
"""
db = sqlite3.connect("words.db", isolation_level=None)
db.executescript("pragma journal_mode=wal; create table words(word); begin immediate")


def add(word):
    db.execute("commit")
    # Had SQLite taken this for another file, closing it would delete the log that `db` writes to.
    with closing(sqlite3.connect("words.db", isolation_level=None)) as second:
        second.execute("update words set word = word")
    db.execute("begin immediate")
    db.execute("insert into words values (?)", [word])
    *seen, lock = subprocess.check_output([sys.executable, "-Sc", OTHER_PROCESS], text=True).split()
    assert lock == "locked"
    assert [word for (word,) in db.execute("select word from words")] == [*seen, word]
    return [*seen, word]


answer(add)
