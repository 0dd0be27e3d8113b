"""Timeouts, pauses, listing, samples and logs."""

import asyncio
import time

import pytest

from keiki.core import (
    Lifecycle,
    Operation,
    SandboxFilter,
    SandboxNotFoundError,
    State,
    StateError,
)
from keiki.errors import UnauthenticatedError
from tests.harness import eventually


async def test_expiry_cuts_a_command_and_leaves_its_cause(user):
    sandbox = await user.new(timeout=600)
    await user.shell(sandbox, "echo hello; echo oops >&2")
    async with await user.spawn(sandbox, "sleep", "600") as stream:
        user.set_timeout(sandbox.id, 0.05)
        with pytest.raises(SandboxNotFoundError, match="timeout ran out"):
            await anext(stream)
    assert await user.events(sandbox.id) == ["created from base", "ended: its timeout ran out"]
    lines = {(r.stream, r.text) for r in (await user.logs(sandbox.id, source="exec")).records}
    assert {("stdout", "hello\n"), ("stderr", "oops\n"), ("event", "exit 0")} < lines


async def test_connect_only_extends(user):
    sandbox, endless = await user.new(timeout=600), await user.new()
    end_at = sandbox.end_at
    assert await user.connect(sandbox.id, timeout=5) == (sandbox, False)
    assert sandbox.end_at == end_at
    await user.connect(sandbox.id, timeout=900)
    assert sandbox.end_at > end_at
    await user.connect(endless.id, timeout=900)
    assert endless.end_at is None


async def test_a_pause_keeps_processes_and_tokens(host, user):
    sandbox = await user.new(timeout=600)
    has_process, token = await user.remember(sandbox), user.access_token(sandbox)
    async with await user.spawn(sandbox, "sleep", "600") as stream:
        await user.pause(sandbox.id)
        with pytest.raises(StateError):
            await anext(stream)
    for refused in (user.pause(sandbox.id), host.core.enter(sandbox.id, token, Operation.EXEC)):
        with pytest.raises(StateError, match="'paused' state"):
            await refused
    connects = await asyncio.gather(*(user.connect(sandbox.id, timeout=60) for _ in range(3)))
    assert [resumed for _, resumed in connects] == [True, False, False]
    await host.core.enter(sandbox.id, token, Operation.EXEC)
    assert await has_process(sandbox)
    with pytest.raises(StateError, match="'running' state"):
        await user.resume(sandbox.id)


@pytest.mark.parametrize("dropped_by", ["pause", "connect"])
async def test_without_memory_only_files_come_back(user, dropped_by):
    sandbox = await user.new()
    has_process = await user.remember(sandbox)
    await user.shell(sandbox, "echo kept > ~/file")
    await user.pause(sandbox.id, memory=dropped_by != "pause")
    await user.connect(sandbox.id, timeout=60, memory=dropped_by != "connect")
    assert await user.shell(sandbox, "cat ~/file") == "kept"
    assert not await has_process(sandbox)


async def test_auto_pause_and_auto_resume(host, user):
    sandbox = await user.new(timeout=0, lifecycle=Lifecycle("pause", auto_resume=True))
    token = user.access_token(sandbox)
    await eventually(lambda: sandbox.state is State.PAUSED)
    with pytest.raises(UnauthenticatedError):
        await host.core.enter(sandbox.id, "wrong", Operation.EXEC)
    with pytest.raises(StateError):
        await host.core.probe(sandbox.id)
    woken = time.time()
    entries = [host.core.enter(sandbox.id, token, Operation.EXEC) for _ in range(3)]
    for _, _, agent in await asyncio.gather(*entries):
        await agent.ping()
    assert sandbox.end_at >= woken + 300


async def test_retention_deletes_a_paused_sandbox(user):
    sandbox = await user.new(lifecycle=Lifecycle(paused_retention=600))
    await user.pause(sandbox.id)
    assert sandbox.delete_at > time.time()
    await user.set_paused_retention(sandbox.id, 0)
    await eventually(lambda: sandbox.state is State.ENDED)
    assert "retention" in sandbox.cause


@pytest.mark.parametrize("transition", ["pause", "resume"])
async def test_a_kill_wins_over_a_transition(user, transition):
    sandbox = await user.new()
    if transition == "resume":
        await user.pause(sandbox.id)
    moving = asyncio.create_task(getattr(user, transition)(sandbox.id))
    for _ in range(3):
        await asyncio.sleep(0)
    await user.kill(sandbox.id)
    with pytest.raises(SandboxNotFoundError, match="killed by request"):
        await moving
    assert sandbox.state is State.ENDED


async def test_a_pause_finishes_though_its_caller_leaves(user):
    sandbox = await user.new()
    pausing = asyncio.create_task(user.pause(sandbox.id))
    await asyncio.sleep(0)
    pausing.cancel()
    assert await user.connect(sandbox.id, timeout=60) == (sandbox, True)


async def test_listing_filters_and_pages(user):
    made = [await user.new(metadata={"n": str(n), "odd": str(n % 2)}) for n in range(4)]
    await user.pause(made[1].id)

    def listed(**where):
        return user.list_sandboxes(SandboxFilter(**where), newest_first=False).items

    assert listed(metadata={"odd": "1"}) == [made[1], made[3]]
    assert listed(metadata={"odd": "1"}, states={State.RUNNING}) == [made[3]]
    assert listed(started_after=made[2].started_at) == made[2:]
    assert (listed(template="base"), listed(template="other")) == (made, [])
    first = user.list_sandboxes(limit=3)
    last = user.list_sandboxes(limit=3, token=first.next_token)
    assert (first.items + last.items, last.next_token) == (made[::-1], None)


async def test_a_sample_is_there_at_once(user):
    sandbox = await user.new()
    sample = (await user.samples(sandbox.id))[0]
    assert 0 < sample.memory_bytes < sandbox.resources.memory_mib << 20
    assert await user.samples(sandbox.id, end=sandbox.started_at - 1) == []


async def test_a_limit_that_acts_is_logged(user):
    sandbox = await user.new(memory_mib=128)
    await user.shell(sandbox, "! python3 -c 'b\"x\" * (1 << 30)'")

    async def told():
        return any("memory" in event for event in await user.events(sandbox.id))

    await eventually(told)
