"""A cached rebuild, a create from a large template, and a notebook cell."""

import asyncio
from collections.abc import AsyncIterator

from keiki.cli.bench.figures import Row, Samples
from keiki.cli.bench.rig import Rig
from keiki.core.templates import INTERPRETER
from keiki.errors import EngineError
from keiki.images import Cache, interpreter

_STEPS = 10
_LARGE = "for n in $(seq 200); do head -c 10M /dev/urandom > $n; done"


def prepare() -> None:
    interpreter.ensure_packages(Cache())


async def rows(rig: Rig) -> AsyncIterator[Row]:
    yield await _rebuild(rig)
    yield await _create_large(rig)
    yield await _cell(rig)


async def _build(rig: Rig, name: str, commands: list[str], origin: str = "base") -> None:
    ids = await rig.e2b("POST", "/v3/templates", {"name": name})
    path = f"/templates/{ids['templateID']}/builds/{ids['buildID']}"
    steps = [{"type": "RUN", "args": [command]} for command in commands]
    await rig.e2b("POST", f"/v2{path}", {"fromTemplate": origin, "steps": steps})
    while (reply := await rig.e2b("GET", f"{path}/status"))["status"] == "building":
        await asyncio.sleep(0.005)
    if reply["status"] != "ready":
        raise EngineError(f"The build of {name} failed: {reply['reason']['message']}")


async def _rebuild(rig: Rig) -> Row:
    commands = [f"touch {number}" for number in range(_STEPS)]
    first = await Samples().time(lambda: _build(rig, "steps", commands))
    again = await Samples().time(lambda: _build(rig, "steps", commands), rig.runs * 4)
    return Row(f"Rebuild an unchanged template of {_STEPS} steps", again, first, "its first build")


async def _create_large(rig: Rig) -> Row:
    async def create(template: str) -> None:
        await rig.run(await rig.create(template), "true")

    await _build(rig, "large", [_LARGE])
    large, base = Samples(), Samples()
    for _ in range(rig.runs * 4):
        await large.time(lambda: create("large"))
        await base.time(lambda: create("base"))
    await rig.clear()
    await rig.e2b("DELETE", "/templates/large")
    return Row("Create from a 2 GB template", large, base, "a create from base")


async def _cell(rig: Rig) -> Row:
    await _build(rig, "notebook", [], INTERPRETER)
    sandbox = await rig.create("notebook")
    headers = rig.envd_headers(sandbox) | {"E2b-Sandbox-Port": "49999"}

    async def run_cell() -> None:
        url, cell = f"{rig.address.e2b_url}/execute", {"code": "6 * 7"}
        if b'"text": "42"' not in (
            reply := await rig.send("POST", url, json=cell, headers=headers)
        ):
            raise EngineError(f"The cell answered {reply[:500]!r}")

    return Row("A notebook cell's round trip", await Samples().time(run_cell, rig.runs * 40))
