"""Create and both forks."""

import asyncio
import socket
from contextlib import closing, suppress

import pytest

from keiki.core import (
    Operation,
    PortMapping,
    Sandbox,
    SandboxNotFoundError,
    SandboxSpec,
    State,
    StateError,
    TeamLimitError,
    TemplateNotFoundError,
)
from keiki.core.agent import Exit, ServiceSpec
from keiki.errors import CapacityError, ConflictError, InvalidError
from tests.core.driver import in_state, succeeded
from tests.core.sockets import free_port
from tests.harness import eventually

UPPERCASE_SERVERS = """
import socket
tcp = socket.create_server(("::1", 8000), family=socket.AF_INET6)
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", 8000))
print("ready", flush=True)
while True:
    with tcp.accept()[0] as client:
        client.sendall(client.recv(100).upper())
    data, peer = udp.recvfrom(100)
    udp.sendto(data.upper(), peer)
"""


def nothing_in_transit():
    return eventually(lambda: not in_state("starting") and not in_state("killing"))


async def test_copies_have_the_sources_state_and_their_own_identity(user):
    source = await user.new(timeout=600, metadata={"a": "b"}, env={"COLOUR": "red"})
    has_process = await user.remember(source)
    before = source.end_at, user.access_token(source)
    copies = await user.fork(source.id, count=3, timeout=300)
    for copy in copies:
        assert await has_process(copy)
        said = await user.shell(copy, "echo $COLOUR $E2B_SANDBOX_ID $(uname -n)")
        assert said == f"red {copy.id} {copy.id}"
        assert (copy.metadata, copy.parent_id) == ({"a": "b"}, source.id)
        assert copy.end_at == copy.started_at + 300
    assert len({user.access_token(each) for each in (source, *copies)}) == 4
    assert (source.end_at, user.access_token(source)) == before
    await user.kill(source.id)
    assert await has_process(copies[0])


async def test_concurrent_forks_share_captures_and_the_sources_stream_goes_on(user):
    source = await user.new()
    async with await user.spawn(
        source, "sh", "-c", "echo a; until [ -e /tmp/go ]; do sleep 0.02; done; echo b"
    ) as stream:
        captures = succeeded("capture")
        forks = await asyncio.gather(*(user.fork(source.id, count=1, timeout=60) for _ in range(5)))
        assert all(isinstance(copy, Sandbox) for (copy,) in forks)
        assert succeeded("capture") - captures == 1
        await user.shell(source, "touch /tmp/go")
        assert b"".join([i.data async for i in stream if not isinstance(i, Exit)]) == b"a\nb\n"


async def test_a_timeout_of_zero_expires_at_once(user):
    source = await user.new()
    (copy,) = await user.fork(source.id, count=1, timeout=0)
    assert copy.end_at == copy.started_at
    await eventually(lambda: copy.state is State.ENDED)
    with pytest.raises(SandboxNotFoundError, match="timeout ran out"):
        user.get(copy.id)


async def test_a_paused_sandbox_is_forked_but_one_in_transition_is_not(user):
    source = await user.new()
    has_process = await user.remember(source)
    pausing = asyncio.create_task(user.pause(source.id))
    await asyncio.sleep(0)
    with pytest.raises(StateError, match="cannot be forked while in 'pausing' state"):
        await user.fork(source.id, count=1, timeout=60)
    await pausing
    forking = asyncio.create_task(user.fork(source.id, count=2, timeout=60))
    await eventually(lambda: in_state("starting") or forking.done())
    await user.kill(source.id)
    assert [await has_process(copy) for copy in await forking] == [True, True]


async def test_room_for_three_when_five_are_asked_for(host, user):
    await host.restart(max_sandboxes=4)
    source = await user.new()
    snapshot = await user.snapshot(source.id)
    with pytest.raises(CapacityError, match="limit of 4"):
        await user.fork_snapshot(snapshot.id, count=5)
    assert user.ids() == {source.id}
    results = await user.fork(source.id, count=5, timeout=60)
    assert [type(each) for each in results] == [Sandbox] * 3 + [CapacityError] * 2

    await user.pause(source.id)
    await user.kill(results[0].id)
    racers = await asyncio.gather(*(user.new() for _ in range(10)), return_exceptions=True)
    assert [type(each) for each in racers] == [Sandbox] * 2 + [CapacityError] * 8
    with pytest.raises(CapacityError):
        await user.resume(source.id)
    assert source.state is State.PAUSED


async def test_a_teams_limits_count_sandboxes_and_the_memory_of_snapshots(host, user):
    source = await user.new(memory_mib=256)
    host.access.change_team(user.team, max_sandboxes=2)
    results = await user.fork(source.id, count=2, timeout=60)
    assert [type(each) for each in results] == [Sandbox, TeamLimitError]
    snapshot = await user.snapshot(source.id)
    await user.kill(results[0].id)
    await user.kill((await user.fork_snapshot(snapshot.id, count=1))[0].id)
    host.access.change_team(user.team, max_sandboxes=0, max_memory_mib=512)
    with pytest.raises(TeamLimitError, match="512 MiB"):
        await user.new(memory_mib=256)
    await user.delete_snapshot(snapshot.id)
    await user.new(memory_mib=256)


@pytest.mark.parametrize("phase", ["capture", "start"])
@pytest.mark.parametrize("blow", ["kill the source", "drop the caller"])
async def test_an_interrupted_fork_leaves_no_orphans(user, phase, blow):
    source = await user.new()
    running, started = in_state("running"), succeeded("start")
    forking = asyncio.create_task(user.fork(source.id, count=8, timeout=60))
    for _ in range(3):
        await asyncio.sleep(0)
    while phase == "start" and succeeded("start") == started and not forking.done():
        await asyncio.sleep(0)
    if blow == "kill the source":
        await user.kill(source.id)
        alive = []
    else:
        forking.cancel()
        alive = [source]
    with suppress(asyncio.CancelledError, SandboxNotFoundError):
        alive += await forking
    await nothing_in_transit()
    assert user.ids() == {each.id for each in alive}
    assert in_state("running") == running - 1 + len(alive)
    for each in alive:
        assert await user.shell(each, "echo here") == "here"


async def test_one_idempotency_key_gives_one_sandbox(user):
    def create(**spec):
        return asyncio.create_task(user.create(SandboxSpec(**spec), idempotency_key="once"))

    dropped, *repeats = create(), create(), create()
    await asyncio.sleep(0)
    dropped.cancel()
    first, second = await asyncio.gather(*repeats)
    assert first is second is await create()
    with pytest.raises(ConflictError, match="different request"):
        await create(timeout=5)
    await nothing_in_transit()
    assert user.ids() == {first.id}


async def test_a_bad_request_makes_nothing(user):
    with pytest.raises(TemplateNotFoundError):
        await user.new(template="nothing")
    with pytest.raises(InvalidError, match="count"):
        await user.fork("nothing", count=101, timeout=1)
    with pytest.raises(InvalidError, match="count 1"):
        await user.fork_snapshot("nothing", count=2, publish=[PortMapping(80, 80)])
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(ConflictError):
        await user.new(publish=(PortMapping(busy.getsockname()[1], 80),))
    assert not user.ids()
    assert not in_state("starting")


async def test_published_ports_reach_a_fork_outlast_a_pause_and_are_freed(user):
    source = await user.new()
    async with await user.spawn(source, "python3", "-c", UPPERCASE_SERVERS) as server:
        await anext(server)
    snapshot, port = await user.snapshot(source.id), free_port()
    publish = [PortMapping(port, 8000), PortMapping(port, 8000, "udp")]
    (copy,) = await user.fork_snapshot(snapshot.id, count=1, publish=publish)

    async def ask():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer), socket.socket(type=socket.SOCK_DGRAM) as peer:
            writer.write(b"tcp")
            answer = await reader.read()
            peer.setblocking(False)
            peer.sendto(b"udp", ("127.0.0.1", port))
            return answer, await asyncio.get_running_loop().sock_recv(peer, 100)

    assert await ask() == (b"TCP", b"UDP")
    await user.pause(copy.id)
    with pytest.raises(ConnectionError):
        await ask()
    await user.resume(copy.id)
    assert await ask() == (b"TCP", b"UDP")
    await user.kill(copy.id)
    socket.create_server(("127.0.0.1", port)).close()


async def test_a_service_starts_with_its_sandbox_and_is_logged(user):
    sandbox = await user.new(service=ServiceSpec(["sh", "-c", "echo up; exec sleep 600"]))
    _, agent = await user.agent(sandbox.id, Operation.READ)
    assert (await agent.service_status()).state == "running"

    async def logged():
        return [r.text for r in (await user.logs(sandbox.id, source="service")).records]

    assert await eventually(logged) == ["up\n"]
    await user.pause(sandbox.id)
    await user.resume(sandbox.id)
    await (await user.agent(sandbox.id, Operation.EXEC))[1].restart_service()

    async def logged_again():
        return await logged() == ["up\n", "up\n"]

    await eventually(logged_again)
