"""Small sandboxes on the engine itself, which takes limits below those that the APIs offer."""

from dataclasses import replace

from keiki.core.agent import AgentError, Command, Identity
from keiki.core.guest import capture_guest, kill_guest, start_guest
from keiki.engine.interface import Resources
from tests.harness.waiting import eventually

MIB = 1 << 20
SMALL = Resources(cpus=1, memory_mib=192, disk_mib=64, max_processes=64)

# Runs each line of its input as Python, and answers with a line.
_OBEY = """
import mmap, os, signal, sys
def fill(mib):
    held = mmap.mmap(-1, mib << 20, mmap.MAP_PRIVATE)
    rewrite(held)
    return held
def rewrite(held):
    held[::4096] = b"x" * (len(held) // 4096)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


class Guest:
    def __init__(self, guests, machine, agent, size):
        self.machine = machine
        self.agent = agent
        self.size = size
        self.events = []
        machine.on_event = self.events.append
        self._guests = guests

    async def run(self, script, user="root"):
        return await self.agent.run(Command(["sh", "-ec", script], user=user))

    async def sh(self, script, user="root"):
        done = await self.run(script, user)
        assert done.exit.code == 0, done
        return done.stdout.decode().strip()

    async def python(self, code, user="root"):
        done = await self.agent.run(Command(["python3", "-Sc", code], user=user))
        assert done.exit.code == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    async def start_python(self):
        """The PID of an interpreter that `tell` gives orders, here and in every copy."""
        command = Command(["python3", "-Sc", _OBEY], stdin=True)
        async with await self.agent.start(command) as process:
            return process.pid

    async def tell(self, pid, line):
        """Whether it lived to carry out the line."""
        async with await self.agent.attach(pid) as stream:
            await self.agent.send_input(pid, line.encode() + b"\n")
            answer = await anext(stream, None)
            assert getattr(answer, "data", b"\n") == b"\n", answer
            return hasattr(answer, "data")

    async def is_alive(self, pid):
        return pid in [process.pid for process in await self.agent.list_processes()]

    async def event(self, words):
        found = await eventually(lambda: [e for e in self.events if words in e], words, timeout=30)
        return found[0]

    async def fork(self, count=1):
        checkpoint = await capture_guest(self.machine, self.agent, memory=True)
        try:
            return [await self._guests.start(self.size, checkpoint) for _ in range(count)]
        finally:
            checkpoint.release()

    async def kill(self):
        await kill_guest(self.machine, self.agent, AgentError("The test is over"))


class Guests:
    def __init__(self, engine, checkpoint):
        self._engine = engine
        self._checkpoint = checkpoint
        self._started = []

    async def __call__(self, **limits):
        return await self.start(replace(SMALL, **limits), self._checkpoint)

    async def start(self, size, checkpoint):
        identity = Identity(sandbox_id="guest", hostname="guest", fork_id="sbx_guest")
        guest = Guest(self, *await start_guest(self._engine, checkpoint, size, identity), size)
        self._started.append(guest)
        return guest

    async def kill(self):
        for guest in self._started:
            await guest.kill()
