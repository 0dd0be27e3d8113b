"""One psql session, whose single transaction stays open until the word `commit`."""

import glob
import subprocess
from subprocess import PIPE

from dialogue import answer

(BIN,) = glob.glob("/usr/lib/postgresql/*/bin")
PSQL = ["psql", "-qAt", "-h", "127.0.0.1", "-v", "ON_ERROR_STOP=1", "postgres"]
WORDS = "select string_agg(word, ' ' order by n) from words;"


def from_outside(query):
    return subprocess.check_output([*PSQL, "-c", query], text=True).split()


def in_session(query):
    print(query, file=session.stdin, flush=True)
    return session.stdout.readline().split()


def add(word):
    if word == "commit":
        in_session("commit; checkpoint; select 1;")
        return from_outside(WORDS)
    words = in_session(f"insert into words(word) values ('{word}'); {WORDS}")
    assert from_outside(WORDS) == []
    return words


subprocess.run([f"{BIN}/initdb", "--no-sync", "-A", "trust", "db"], check=True, stdout=PIPE)
subprocess.run([f"{BIN}/pg_ctl", "-sD", "db", "-l", "log", "-o", "-k /tmp", "start"], check=True)
from_outside("create table words(n serial, word text)")
session = subprocess.Popen(PSQL, stdin=PIPE, stdout=PIPE, text=True)
in_session("begin; select count(*) from pg_class;")
answer(add)
