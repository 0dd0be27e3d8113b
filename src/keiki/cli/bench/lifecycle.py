"""Create, run a command, pause, resume and list."""

import asyncio
import subprocess
from collections.abc import AsyncIterator

from keiki.cli.bench import sdk_command
from keiki.cli.bench.figures import Row, Samples, fits
from keiki.cli.bench.fork import READ, warmed
from keiki.cli.bench.rig import Rig

_LISTED = 1000


async def locally(*argv: str, times: int) -> Samples:
    async def run() -> None:
        subprocess.run(argv, check=True, capture_output=True)

    return await Samples().time(run, times)


async def rows(rig: Rig) -> AsyncIterator[Row]:
    for row in await _create(rig):
        yield row
    sandbox, times = await rig.create(), rig.runs * 100
    ours = await Samples().time(lambda: rig.run(sandbox, "true"), times)
    yield Row(
        "`true` by crucible's exec", ours, await locally("true", times=times), "subprocess.run", 2
    )
    ours = await sdk_command.measure(rig, sandbox, times)
    # Without the host's profile, which may do any amount of work.
    shell = await locally("bash", "--noprofile", "-lc", "true", times=times)
    yield Row("`true` by the SDK, less the SDK's own cost", ours, shell, "bash -lc true", 2)
    for row in await _pause_and_resume(rig):
        yield row
    await rig.clear()
    if fits(_LISTED * 6):
        yield await _list(rig)


async def _create(rig: Rig) -> tuple[Row, Row]:
    """A snapshot of `base` has no spares, so creating from it is always a whole restore."""

    async def create(template: str) -> None:
        await rig.run(await rig.create(template), "true")

    snapshot = await rig.e2b("POST", f"/sandboxes/{await rig.create()}/snapshots", {})
    await create("base")
    pooled, cold, theirs = Samples(), Samples(), Samples()
    async with (await rig.plain()).source() as idle:
        await idle.dump()
        for _ in range(rig.runs * 4):
            await pooled.time(lambda: create("base"))
            await cold.time(lambda: create(snapshot["snapshotID"]))
            await theirs.time(idle.restore)
    await rig.clear()
    name, against = "Create until the first command returns", "a plain restore"
    return Row(f"{name}, pooled", pooled, theirs, against, 1 / 2), Row(
        f"{name}, cold", cold, theirs, against
    )


async def _pause_and_resume(rig: Rig) -> tuple[Row, Row]:
    pause, resume = Samples(), Samples()

    async def wake() -> None:
        await rig.e2b("POST", f"/sandboxes/{sandbox}/connect", {"timeout": 3600})
        await READ.ask_all(rig, [sandbox])

    for _ in range(rig.runs * 2):
        sandbox = await warmed(rig, 64)
        await pause.time(lambda: rig.e2b("POST", f"/sandboxes/{sandbox}/pause"))  # noqa: B023
        await resume.time(wake)
    return Row("Pause to disk, 64 MiB heap", pause), Row("Resume, until it has read it", resume)


async def _list(rig: Rig) -> Row:
    source = await rig.create()
    for count in [100] * 9 + [99]:
        await rig.fork(source, count)

    async def list_all() -> None:
        url, found = f"{rig.address.e2b_url}/v2/sandboxes", 0
        query: dict[str, str] | None = {}
        while query is not None:
            async with rig.http.get(url, params=query, headers={"X-API-Key": rig.key}) as reply:
                found += len(await reply.json())
            token = reply.headers.get("X-Next-Token")
            query = {"nextToken": token} if token else None
        assert found == _LISTED

    await asyncio.sleep(1)
    return Row(f"List {_LISTED:,} running sandboxes", await Samples().time(list_all, rig.runs * 4))
