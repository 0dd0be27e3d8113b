"""A live fork, until every copy has read 64 MiB of its heap."""

import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from keiki.cli.bench import fan_out, heap_app, plain
from keiki.cli.bench.fan_out import Question
from keiki.cli.bench.figures import Row, Samples, cores, fits, settle
from keiki.cli.bench.heap_app import PAUSE_PORT, PORT
from keiki.cli.bench.rig import Rig

READ = Question(PORT, "/read", heap_app.ANSWER)

_GIB = 1024
_TARGETS = {
    (64, 1): 1 / 2,
    (64, 10): None,
    (64, 100): 1 / 4,
    (_GIB, 1): None,
    (_GIB, 10): None,
    (_GIB, 16): 1 / 10,
    (_GIB, 100): None,
}


async def warmed(rig: Rig, heap_mib: int, file_bytes: int = 0) -> str:
    sandbox = await rig.create()
    await rig.run(sandbox, "sh", "-c", heap_app.start(heap_mib, file_bytes))
    await READ.ask_all(rig, [sandbox])
    return sandbox


def sized(heap_mib: int, count: int) -> str:
    heap = f"{heap_mib // _GIB} GiB" if heap_mib >= _GIB else f"{heap_mib} MiB"
    return f"{count} {'copy' if count == 1 else 'copies'}, {heap} heap"


async def rows(rig: Rig) -> AsyncIterator[Row]:
    cold = {}
    for (heap_mib, count), target in _TARGETS.items():
        if fits(3 * heap_mib):
            cold[heap_mib, count] = await _first_fork(rig, heap_mib, count, target)
            yield cold[heap_mib, count]
    if fits(4 * _GIB):
        yield await _forked_before(rig, cold[64, 100])
        yield await _fork_of_fork(rig, cold[64, 1])
        yield await _pause(rig)


async def _first_fork(rig: Rig, heap_mib: int, count: int, target: float | None) -> Row:
    """Each run has a new source, so that no earlier fork helps. The two sides take turns."""
    row, costs = Row(f"Fork {sized(heap_mib, count)}", Samples()), []
    async with AsyncExitStack() as stack:
        if fits((count + 1) * (heap_mib + 20)):
            row.baseline, row.against, row.target = Samples(), "plain CRIU", target
            starting = (await rig.plain()).source(heap_app.start(heap_mib))
            original = await stack.enter_async_context(starting)
        for _ in range(rig.runs * (4 if heap_mib * count <= 640 else 1)):
            source = await warmed(rig, heap_mib)
            costs.append(int(await rig.ask(source, PORT, "/cost")) / 1e9)
            await rig.kill(source, *await fan_out.in_keiki(rig, source, count, READ, row.keiki))
            if row.baseline:
                await fan_out.in_plain(original, count, READ, row.baseline)
    row.floor = min(costs) * math.ceil(count / cores())
    return row


async def _forked_before(rig: Rig, small: Row) -> Row:
    name = f"Fork {sized(_GIB, 100)}, 1 GB file open, forked before"
    row = Row(name, Samples(), small.keiki, sized(64, 100), 1.5, floor=small.floor)
    source = await warmed(rig, _GIB, 10**9)
    await rig.fork(source, 1)
    for _ in range(rig.runs):
        await rig.kill(*await fan_out.in_keiki(rig, source, 100, READ, row.keiki))
    await rig.clear()
    return row


async def _fork_of_fork(rig: Rig, small: Row) -> Row:
    name = "Fork a fork that changed 10 MiB of 1 GiB"
    row = Row(name, Samples(), small.keiki, sized(64, 1), 2, floor=small.floor)
    (source,) = await rig.fork(await warmed(rig, _GIB), 1)
    for _ in range(rig.runs * 4):
        await rig.ask(source, PORT, "/change")
        (source,) = await fan_out.in_keiki(rig, source, 1, READ, row.keiki)
    await rig.clear()
    return row


async def _pause(rig: Rig) -> Row:
    """How long in all a process of the source did not run."""
    ours, theirs = Samples(), Samples()
    for _ in range(rig.runs):
        source = await warmed(rig, _GIB)
        await rig.run(source, "sh", "-c", heap_app.start_pause_watch())
        await settle()
        await rig.ask(source, PAUSE_PORT, "/")
        await rig.fork(source, 1)
        ours.values.append(int(await rig.ask(source, PAUSE_PORT, "/")) / 1e9)
        await rig.clear()
    script = heap_app.start(_GIB), heap_app.start_pause_watch()
    async with (await rig.plain()).source(*script) as original:
        for _ in range(rig.runs):
            await original.drop_copies()
            await settle()
            await plain.ask(original.machine, PAUSE_PORT, "/")
            await original.dump()
            theirs.values.append(int(await plain.ask(original.machine, PAUSE_PORT, "/")) / 1e9)
    return Row("Source's pause, 1 GiB heap", ours, theirs, "a plain dump", 1 / 5)
