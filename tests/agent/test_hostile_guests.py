"""What a guest's own programs can do to its agent, and who pays."""

import asyncio
import signal

import pytest

from keiki.core.agent import AgentError, AgentTimeoutError, Command
from keiki.core.guest import capture_guest
from keiki.guest.protocol import ADDRESS, CALL, HEADER
from tests.agent.guests import rest, take
from tests.harness import eventually

REMOVE = b'["file.remove",{"path":"/root/kept","user":"root"}]'
CALL_THE_AGENT = f"""
import os, socket
def call():
    peer = socket.socket(socket.AF_UNIX)
    peer.connect({ADDRESS!r})
    try:
        peer.sendall({HEADER.pack(CALL, 1, len(REMOVE), 0) + REMOVE!r})
    except ConnectionError:
        pass
    return peer
for _ in range(50):
    if not os.fork():  # A caller that is gone before it is accepted.
        call()
        os._exit(0)
    os.wait()
    try:
        assert call().recv(1) == b""
    except ConnectionError:
        pass
"""
FLOOD = f"""
import socket
print(flush=True)
for _ in range(1_000_000):
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect({ADDRESS!r})
"""
STOP = """
import ctypes, time
assert ctypes.CDLL(None).ptrace(16, 1, 0, 0) == 0
time.sleep(600)
"""
WRECK = """
with open("/proc/1/mem", "r+b", 0) as memory:
    for line in open("/proc/1/maps"):
        if "[stack]" in line:
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            memory.seek(start)
            memory.write(bytes(end - start))
"""


def python(code, **options):
    return Command(["python3", "-ISc", code], **options)


@pytest.mark.parametrize("user", ["user", "root"])
async def test_nobody_inside_can_call_the_agent_or_displace_the_daemon(guest, user):
    await guest.shell("touch /root/kept")
    done = await guest.agent.run(python(CALL_THE_AGENT, user=user))
    assert (done.exit.code, done.stderr) == (0, b"")
    await guest.shell("test -e /root/kept")


async def test_a_lesser_user_gets_nothing_of_the_agents(guest):
    script = "ls /proc/$$/fd; ! ls /proc/1/fd && ! head -c0 /proc/1/mem && ! kill -0 1"
    assert (await guest.shell(script, user="user")).split() == ["0", "1", "2"]
    ids = await guest.shell("grep -E '^(Uid|CapPrm)' /proc/self/status; id -u", user="user")
    _, *uids, _, capabilities, uid = ids.split()
    assert (set(uids), int(capabilities, 16)) == ({uid}, 0)
    assert b"AssertionError" in (await guest.agent.run(python(STOP, user="user"))).stderr


async def test_no_signal_stops_the_agent(guest):
    await guest.shell("for n in $(seq 64); do kill -$n 1; done")
    assert await guest.shell("echo here") == "here\n"


async def test_the_agent_answers_through_a_flood_of_connections(guest):
    flood = await guest.agent.start(python(FLOOD, user="user"))
    await take(flood, 1)
    for _ in range(5):
        async with guest.agent.detached():
            pass
        assert await guest.shell("echo here") == "here\n"
    await guest.agent.signal(flood.pid, signal.SIGKILL)
    assert (await rest(flood))[1].signal == signal.SIGKILL


async def test_a_guest_that_stops_its_agent_harms_only_itself(guests, guest):
    sibling = await guests.fork(guest)
    guest.agent._connection.patience = 0.2
    guest.agent._connection._watchdog = None
    starting = asyncio.create_task(guest.agent.start(python(STOP)))

    def is_stopped():
        with open(f"/proc/{guest.machine.pid}/status") as status:
            return "tracing stop" in status.read()

    await eventually(is_stopped)
    with pytest.raises(AgentTimeoutError):
        await guest.agent.ping()
    with pytest.raises(AgentTimeoutError):
        await capture_guest(guest.machine, guest.agent, memory=True)
    assert await sibling.shell("echo here") == "here\n"
    await guest.machine.kill()
    await asyncio.gather(starting, return_exceptions=True)


async def test_a_guest_that_wrecks_its_agent_ends_alone(guests, guest):
    sibling = await guests.fork(guest)
    with pytest.raises(AgentError):
        await guest.agent.run(python(WRECK))
    assert "agent exited" in await guest.machine.wait()
    assert await sibling.shell("echo here") == "here\n"
