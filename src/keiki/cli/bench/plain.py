"""The baseline: one dump, then one ordinary `criu restore` a copy, of the same container.

It runs in this process, with no API, network or database to pay for, which favours it.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

from keiki.core.agent import AgentError, Command, Identity
from keiki.core.guest import capture_guest, start_guest
from keiki.core.startup import BASE_RESOURCES
from keiki.engine.container.engine import ContainerEngine
from keiki.engine.interface import Checkpoint, Machine
from keiki.errors import EngineError
from keiki.images import Images


class Plain:
    def __init__(self, engine: ContainerEngine, root: Checkpoint) -> None:
        self.engine = engine
        self.root = root

    @classmethod
    @asynccontextmanager
    async def open(cls, folder: Path, images: Images) -> AsyncIterator[Self]:
        folder.mkdir(0o700)
        engine = ContainerEngine(folder, images.criu, images.runtime, plain=True)
        await engine.open(keep=())
        try:
            yield cls(engine, await engine.import_root(images.base_root))
        finally:
            await engine.close()

    @asynccontextmanager
    async def source(self, *script: str, root: Checkpoint | None = None) -> AsyncIterator["Source"]:
        """A machine in which these shell commands have run."""
        identity = Identity(sandbox_id="plain", hostname="plain", fork_id="plain", user="root")
        machine, agent = await start_guest(self.engine, root or self.root, BASE_RESOURCES, identity)
        source = Source(self.engine, machine, lambda: capture_guest(machine, agent, memory=True))
        try:
            for line in script:
                if (done := await agent.run(Command(["sh", "-c", line]))).exit.code:
                    raise EngineError(f"The baseline's set-up failed: {done.stderr!r}")
            yield source
        finally:
            agent.close(AgentError("The benchmark is over"))
            await source.drop_copies()
            await machine.kill()


class Source:
    def __init__(
        self,
        engine: ContainerEngine,
        machine: Machine,
        capture: Callable[[], Awaitable[Checkpoint]],
    ) -> None:
        self.machine = machine
        self._engine = engine
        self._capture = capture
        self._dump: Checkpoint | None = None
        self._copies: list[Machine] = []

    async def dump(self) -> None:
        await self.drop_copies()
        self._dump = await self._capture()

    async def restore(self) -> Machine:
        assert self._dump
        self._copies.append(copy := await self._engine.start(self._dump, BASE_RESOURCES))
        return copy

    async def drop_copies(self) -> None:
        await asyncio.gather(*(copy.kill() for copy in self._copies))
        if self._dump:
            self._dump.release()
        self._dump, self._copies = None, []


async def ask(machine: Machine, port: int, path: str) -> bytes:
    """The body of the guest's answer to an HTTP request."""
    connection = machine.open_socket(socket.AF_INET, socket.SOCK_STREAM)
    await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", port))
    reader, writer = await asyncio.open_connection(sock=connection)
    try:
        writer.write(f"GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
        return (await reader.read()).partition(b"\r\n\r\n")[2]
    finally:
        writer.close()
