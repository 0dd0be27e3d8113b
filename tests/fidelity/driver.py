"""Sandboxes on an engine in this process, started and captured as the core does it."""

import asyncio
import json
from pathlib import Path

from keiki.core.agent import AgentError, Command, Exit, Identity
from keiki.core.guest import capture_guest, kill_guest, start_guest
from keiki.engine.interface import Resources
from tests.harness import eventually

PROGRAMS = Path(__file__).with_name("programs")
RESOURCES = Resources(cpus=2, memory_mib=2048, disk_mib=4096)


class Boxes:
    """Starts sandboxes, and ends those that are left."""

    def __init__(self, engine, runtime):
        self.engine = engine
        self.runtime = runtime
        self.running = set()
        self._started = 0

    async def start(self, checkpoint, parent=None):
        self._started += 1
        name = f"box{self._started}"
        identity = Identity(sandbox_id=name, hostname=name, fork_id=name, user="user")
        box = Box(self, name, *await start_guest(self.engine, checkpoint, RESOURCES, identity))
        box.told = list(parent.told) if parent else []
        self.running.add(box)
        return box

    async def close(self):
        await asyncio.gather(*(box.kill() for box in self.running))


class Box:
    def __init__(self, boxes, name, machine, agent):
        self.boxes = boxes
        self.name = name
        self.machine = machine
        self.agent = agent
        self.told = []
        """What its program was told, here and in its ancestors before they were forked."""

    async def sh(self, script, user=None):
        done = await self.agent.run(Command(["bash", "-ec", script], user=user))
        assert done.exit.code == 0, (script, done.stdout[-2000:], done.stderr[-2000:])
        return done.stdout.decode().strip()

    async def until(self, script, user=None):
        async def holds():
            return (await self.agent.run(Command(["sh", "-c", script], user=user))).exit.code == 0

        await eventually(holds, f"`{script}` in {self.name}", timeout=120)

    async def put(self, *programs):
        for name in programs:
            await self.agent.write_file(name, (PROGRAMS / name).read_bytes())

    async def spawn(self, script, user=None):
        """Start the one program that `ask` and `finish` talk to."""
        command = Command(["bash", "-ec", script], stdin=True, user=user, tag="program")
        (await self.agent.start(command)).close()

    async def serve(self, program, *arguments):
        """Start one of the Python programs that answer each line with a line of JSON."""
        await self.put("dialogue.py", program)
        await self.spawn(f"exec python3 {program} {' '.join(arguments)}")

    async def serve_bare(self, path, *arguments):
        """`serve`, as root on the agent's own Python, which needs nothing of the root."""
        python = self.boxes.runtime.argv[:-1]
        argv = [*python, path.read_text(), *arguments]
        command = Command(argv, env={"LC_ALL": "C"}, stdin=True, user="0", cwd="/", tag="program")
        (await self.agent.start(command)).close()

    async def ask(self, line):
        said = {"stdout": b"", "stderr": b""}
        async with await self.agent.attach("program") as stream:
            await self.agent.send_input("program", f"{line}\n".encode())
            async for event in stream:
                assert not isinstance(event, Exit), f"{self.name}: {said['stderr'].decode()}"
                said[event.channel] += event.data
                if said["stdout"].endswith(b"\n"):
                    return json.loads(said["stdout"])
        raise AssertionError("the stream ended without an exit")

    async def tell(self):
        """Give the program a new word. It must answer with just the words that it was told."""
        self.told.append(f"{self.name}x{len(self.told)}")
        assert await self.ask(self.told[-1]) == self.told

    async def finish(self):
        """Wait for the program to succeed."""
        async with await self.agent.attach("program") as stream:
            *output, end = [event async for event in stream]
        assert end.code == 0, b"".join(event.data for event in output)[-3000:].decode()

    async def capture(self, *, memory=True):
        return await capture_guest(self.machine, self.agent, memory=memory)

    async def fork(self, count=1):
        checkpoint = await self.capture()
        try:
            return await asyncio.gather(*(self.boxes.start(checkpoint, self) for _ in range(count)))
        finally:
            checkpoint.release()

    async def kill(self):
        self.boxes.running.discard(self)
        await kill_guest(self.machine, self.agent, AgentError("killed"))


async def three_generations(source, step=Box.tell, *, width=2):
    """Run `step` in the source, then after each fork in the forked sandbox and its copies.

    Returns the source and all copies, oldest first.
    """
    await step(source)
    family = [source]
    for _ in range(3):
        parent = family[-1]
        copies = await parent.fork(width)
        await asyncio.gather(*map(step, [parent, *copies]))
        family += copies
    return family
