"""Starts and forks guests, and reads their streams."""

from dataclasses import dataclass

from keiki.core.agent import Agent, AgentError, Command, Identity, Output
from keiki.core.guest import capture_guest, kill_guest, start_guest
from keiki.core.ids import new_id
from keiki.engine.interface import Machine, Resources

RESOURCES = Resources(cpus=2, memory_mib=512, disk_mib=1024)


@dataclass
class Guest:
    machine: Machine
    agent: Agent

    async def shell(self, script, **options):
        done = await self.agent.run(Command(["sh", "-c", script], **options))
        assert done.exit.code == 0, done
        return done.stdout.decode()

    async def start(self, script, **options):
        return await self.agent.start(Command(["sh", "-c", script], **options))

    async def agent_kib(self):
        """The agent's anonymous memory."""
        return int((await self.shell("grep RssAnon /proc/1/status")).split()[1])


class Guests:
    def __init__(self, engine):
        self._engine = engine
        self._guests = []

    async def start(self, checkpoint):
        name = new_id()
        identity = Identity(sandbox_id=name, hostname=name, fork_id=name)
        self._guests.append(
            Guest(*await start_guest(self._engine, checkpoint, RESOURCES, identity))
        )
        return self._guests[-1]

    async def fork(self, guest):
        checkpoint = await capture_guest(guest.machine, guest.agent, memory=True)
        try:
            return await self.start(checkpoint)
        finally:
            checkpoint.release()

    async def close(self):
        for guest in self._guests:
            await kill_guest(guest.machine, guest.agent, AgentError("The test is over"))


def numbers(first, last):
    return "".join(f"{number}\n" for number in range(first, last + 1)).encode()


async def take(stream, size):
    """At least `size` bytes of output."""
    data = bytearray()
    while len(data) < size:
        data += (await anext(stream)).data
    return bytes(data)


async def rest(stream):
    """The remaining output, and the exit."""
    pieces = []
    while isinstance(item := await anext(stream), Output):
        pieces.append(item.data)
    return b"".join(pieces), item
