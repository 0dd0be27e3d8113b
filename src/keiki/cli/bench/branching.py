"""Rollback, promote, diff and map."""

import asyncio
import json
from collections.abc import AsyncIterator
from functools import partial

from keiki.cli.bench.figures import Row, Samples, fits
from keiki.cli.bench.fork import READ, sized, warmed
from keiki.cli.bench.heap_app import PORT
from keiki.cli.bench.rig import Rig

_FILES = (
    "mkdir -p /tmp/$1; cd /tmp/$1; seq $2 | xargs mkdir -p; "
    "for folder in *; do for n in $(seq 100); do echo $n $3 >$folder/$n; done; done"
)
_TASKS = 100


async def rows(rig: Rig) -> AsyncIterator[Row]:
    for heap_mib in 128, 1024:
        if fits(4 * heap_mib):
            for row in await _rollback_and_promote(rig, heap_mib):
                yield row
            await rig.clear()
    for row in await _diff(rig):
        yield row
    await rig.clear()
    yield await _map(rig)


async def _rollback_and_promote(rig: Rig, heap_mib: int) -> tuple[Row, Row]:
    """Each is timed until the sandbox has read its heap, after it changed 10 MiB of it."""
    source = await warmed(rig, heap_mib)
    snapshot = await rig.e2b("POST", f"/sandboxes/{source}/snapshots")
    copies: list[str] = []

    async def roll_back() -> None:
        await rig.e2b("POST", f"/sandboxes/{source}/rollback", snapshot)
        await READ.ask_all(rig, [source])

    async def fork() -> None:
        copies[:] = await rig.fork(source, 1)
        await READ.ask_all(rig, copies)

    async def promote() -> None:
        await rig.e2b("POST", f"/sandboxes/{copies[0]}/promote")
        await READ.ask_all(rig, [source])

    rollbacks, forks, promotions = Samples(), Samples(), Samples()
    for _ in range(rig.runs * 4):
        await rig.ask(source, PORT, "/change")
        await forks.time(fork)
        await rig.ask(copies[0], PORT, "/change")
        await promotions.time(promote)
        await rig.ask(source, PORT, "/change")
        await rollbacks.time(roll_back)
    await rig.e2b("DELETE", f"/templates/{snapshot['snapshotID']}")
    heap = sized(heap_mib, 1).partition(", ")[2]
    return (
        Row(f"Roll back, {heap}", rollbacks, forks, "one fork", 1),
        Row(f"Promote, {heap}", promotions, forks, "one fork"),
    )


async def _diff(rig: Rig) -> list[Row]:
    async def write(sandbox: str, folder: str, files: int, text: str) -> None:
        await rig.run(sandbox, "bash", "-ec", _FILES, "bash", folder, str(files // 100), text)

    async def diffs(source: str, files: int, form: str = "json") -> Samples:
        """The first diff of a new fork, which has to capture the changes."""
        samples = Samples()
        for _ in range(rig.runs):
            (copy,) = await rig.fork(source, 1)
            await write(copy, "changed", files, "new")
            url = f"{rig.address.e2b_url}/sandboxes/{copy}/diff?format={form}"
            await samples.time(partial(rig.send, "GET", url, headers={"X-API-Key": rig.key}))
            assert len(await rig.e2b("GET", f"/sandboxes/{copy}/diff")) == files
            await rig.kill(copy)
        return samples

    source = await rig.create()
    await write(source, "changed", 100, "old")
    few = await diffs(source, 100)
    found = [
        Row("Diff of 100 files", few),
        Row("Patch of 100 files", await diffs(source, 100, "patch")),
        Row("Diff of 10,000 files", await diffs(source, 10_000), few, "100 files", 100),
    ]
    await write(source, "untouched", 50_000, "old")
    crowded = await diffs(source, 100)
    return [*found, Row("Diff of 100 files among 50,000 more", crowded, few, "100 alone", 1.5)]


async def _map(rig: Rig) -> Row:
    source = await rig.create()
    url = f"{rig.address.e2b_url}/sandboxes/{source}/map"
    body = {"cmd": "cat input", "tasks": [{"files": [{"path": "input", "content": "x"}]}] * _TASKS}

    async def in_one_call() -> None:
        reply = await rig.send("POST", url, json=body, headers={"X-API-Key": rig.key})
        assert [json.loads(line)["stdout"] for line in reply.splitlines() if line] == ["x"] * _TASKS

    async def perform(copy: str) -> None:
        headers = rig.envd_headers(copy) | {"Content-Type": "application/octet-stream"}
        await rig.send(
            "POST", f"{rig.address.e2b_url}/files?path=/input", data=b"x", headers=headers
        )
        assert await rig.run(copy, "/bin/bash", "-l", "-c", "cat /input") == b"x"
        await rig.kill(copy)

    async def call_by_call() -> None:
        await asyncio.gather(*map(perform, await rig.fork(source, _TASKS)))

    ours, theirs = Samples(), Samples()
    for _ in range(rig.runs):
        await ours.time(in_one_call)
        await theirs.time(call_by_call)
    return Row(f"Map {_TASKS} tasks", ours, theirs, "fork, write, run and kill")
