"""An asyncio server and a Node server under loopback load. Each line asks both afresh.

With the argument `restless`, it also keeps processes, files and a database changing.
"""

import asyncio
import itertools
import json
import os
import sqlite3
import sys

NODE = "require('http').createServer((q, r) => r.end(q.url)).listen(8001, '127.0.0.1', console.log)"
CHURN = """mkdir -p t/$1/u; seq 500 | gzip > t/$1/u/a; ln t/$1/u/a t/$1/b; mv t/$1/u t/$1/v
           zcat t/$1/b t/$1/v/a | wc -l; rm -r t/$1"""
done = {}


async def reply(reader, writer):
    path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
    writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + path)
    writer.close()


async def fetch(port, path):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return (await reader.read()).decode().partition("\r\n\r\n")[2]
    finally:
        writer.close()


async def load(port, number):
    try:
        body = await fetch(port, f"/{number}")
    except ConnectionError:  # it was not yet accepted at a fork
        return
    assert body in (f"/{number}", ""), body


async def run_commands(_, number):
    shell = await asyncio.create_subprocess_exec("sh", "-ec", CHURN, "-", str(number), stdout=-1)
    assert await shell.communicate() == (b"1000\n", None)
    assert shell.returncode == 0


async def transact(db, number):
    with db:
        assert db.execute("update counter set n = n + 1 returning n").fetchall() == [(number + 1,)]


async def repeat(step, argument):
    for number in itertools.count():
        await step(argument, number)
        done[step, argument] = number
        await asyncio.sleep(0.005)


async def main():
    await asyncio.start_server(reply, "127.0.0.1", 8000)
    node = await asyncio.create_subprocess_exec("node", "-e", NODE, stdin=-3, stdout=-1)
    await node.stdout.readline()
    jobs = [(load, 8000), (load, 8001)]
    if "restless" in sys.argv:
        db = sqlite3.connect("busy.db")
        db.executescript("pragma journal_mode=wal; create table counter as select 0 n")
        jobs += [(run_commands, None), (transact, db)]
    async with asyncio.TaskGroup() as group:
        for job in jobs:
            group.create_task(repeat(*job)).add_done_callback(give_up)
        while await asyncio.to_thread(sys.stdin.readline):
            for _ in range(2):  # so that every job finishes what it was doing, and one more
                done.clear()
                while len(done) < len(jobs):
                    await asyncio.sleep(0.005)
            print(json.dumps([await fetch(port, "/up") for port in (8000, 8001)]), flush=True)


def give_up(task):
    task.print_stack()
    os._exit(1)


asyncio.run(main())
