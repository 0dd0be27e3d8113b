"""Host memory for each copy that has read its heap, beyond the snapshot's own."""

import asyncio
import json
from collections.abc import AsyncIterator

from keiki.cli.bench import heap_app
from keiki.cli.bench.figures import Row, Samples, fits, settle, used_mib
from keiki.cli.bench.fork import READ, sized, warmed
from keiki.cli.bench.rig import Rig

_MAX_READINGS = 30
_LIMITS = {(64, 100): 4.0, (1024, 100): 8.0}


async def rows(rig: Rig) -> AsyncIterator[Row]:
    for heap_mib in filter(lambda size: fits(4 * size), (64, 1024)):
        source = await warmed(rig, heap_mib)
        snapshot = json.loads(await rig.crucible("POST", f"/sandboxes/sbx_{source}/snapshot"))["id"]
        await _fork_snapshot(rig, snapshot, 1)  # keeps it loaded, and warms what all copies share
        for count in 1, 10, 100:
            name, ours = f"Memory a copy, {sized(heap_mib, count)}", Samples()
            for _ in range(rig.runs):  # All stay, so that no run reuses what another has freed.
                before = await _used()
                await _fork_snapshot(rig, snapshot, count)
                ours.values.append((await _used() - before) / count)
            row = Row(name, ours, unit="MiB", limit=_LIMITS.get((heap_mib, count)))
            if fits((count + 4) * (heap_mib + 20)):
                row.baseline, row.against = await _plain(rig, heap_mib, count), "plain CRIU"
            yield row
        await rig.clear()
        await rig.crucible("DELETE", f"/snapshots/{snapshot}")
    if fits(4096):
        yield await _fork_of_fork(rig)


async def _used() -> float:
    """The kernel frees in the background, so this waits until the figure stands still."""
    await settle()
    last = used_mib()
    for _ in range(_MAX_READINGS):
        await asyncio.sleep(0.5)
        if abs(last - (last := used_mib())) < 0.2:
            break
    return last


async def _fork_snapshot(rig: Rig, snapshot: str, count: int) -> list[str]:
    reply = json.loads(await rig.crucible("POST", f"/snapshots/{snapshot}/fork", {"count": count}))
    copies = [sandbox["id"].removeprefix("sbx_") for sandbox in reply["sandboxes"]]
    await READ.ask_all(rig, copies)
    return copies


async def _plain(rig: Rig, heap_mib: int, count: int) -> Samples:
    async with (await rig.plain()).source(heap_app.start(heap_mib)) as original:
        await original.dump()
        before = await _used()
        await READ.ask_restored(original, count)
        return Samples([(await _used() - before) / count])


async def _fork_of_fork(rig: Rig) -> Row:
    row = Row("Memory to fork a fork that changed 10 MiB of 1 GiB", Samples(), unit="MiB", limit=32)
    (source,) = await rig.fork(await warmed(rig, 1024), 1)
    for _ in range(rig.runs):
        await rig.ask(source, heap_app.PORT, "/change")
        before = await _used()
        (source,) = await rig.fork(source, 1)
        await READ.ask_all(rig, [source])
        row.keiki.values.append(await _used() - before)
    return row
