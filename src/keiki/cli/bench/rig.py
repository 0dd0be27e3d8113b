"""A server of the benchmark's own, and a lean client of both its listeners."""

import asyncio
import json
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import aiohttp

from keiki.api.crucible.frames import EXIT, HEADER, STDOUT
from keiki.cli.address import Address, find_server
from keiki.cli.bench.plain import Plain
from keiki.core import read_first_key
from keiki.engine.container import guest_network, linux
from keiki.errors import EngineError, NotFoundError
from keiki.images import Images

_HOUR = 3600


def leave_host_network() -> None:
    """So that the benchmark's server makes its links and rules where nobody else is."""
    linux.unshare(linux.CLONE_NEWNET)
    guest_network.raise_loopback()


class Rig:
    def __init__(
        self,
        folder: Path,
        images: Images,
        runs: int,
        http: aiohttp.ClientSession,
        stack: AsyncExitStack,
    ) -> None:
        self.folder = folder
        self.images = images
        self.runs = runs
        self.http = http
        self.data_dir = folder / "data"
        self.address: Address = find_server(self.data_dir)
        self.key = read_first_key(self.data_dir)
        self.tokens: dict[str, str] = {}
        """Each sandbox's access token."""
        self._stack = stack
        self._plain: Plain | None = None

    @classmethod
    @asynccontextmanager
    async def open(
        cls, folder: Path, images: Images, runs: int, *flags: str
    ) -> AsyncIterator[Self]:
        """`flags` go to `keiki serve`."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(_server(folder / "data", *flags))
            http = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=600),
                read_bufsize=1 << 20,
            )
            rig = cls(folder, images, runs, await stack.enter_async_context(http), stack)
            stack.push_async_callback(rig.clear)
            yield rig

    async def plain(self) -> Plain:
        if not self._plain:
            opening = Plain.open(self.folder / "plain", self.images)
            self._plain = await self._stack.enter_async_context(opening)
        return self._plain

    # Requests

    async def send(self, method: str, url: str, **options: Any) -> bytes:
        async with self.http.request(method, url, **options) as reply:
            body = await reply.read()
        if not reply.ok:
            raise EngineError(f"{method} {url} answered {reply.status}: {body[:500]!r}")
        return body

    async def e2b(self, method: str, path: str, body: object = None) -> Any:
        headers = {"X-API-Key": self.key}
        reply = await self.send(method, self.address.e2b_url + path, json=body, headers=headers)
        return json.loads(reply or b"null")

    async def crucible(self, method: str, path: str, body: object = None) -> bytes:
        headers = {"Authorization": f"Bearer {self.key}"}
        return await self.send(method, self.address.crucible_url + path, json=body, headers=headers)

    def envd_headers(self, sandbox: str) -> dict[str, str]:
        return {"E2b-Sandbox-Id": sandbox, "X-Access-Token": self.tokens[sandbox]}

    # Sandboxes, by their IDs

    async def create(self, template: str = "base", **body: object) -> str:
        request = {"templateID": template, "timeout": _HOUR, **body}
        return self.note(await self.e2b("POST", "/v2/sandboxes", request))

    async def fork(self, source: str, count: int) -> list[str]:
        request = {"count": count, "timeout": _HOUR}
        entries = await self.e2b("POST", f"/sandboxes/{source}/fork", request)
        if failed := next((entry for entry in entries if "error" in entry), None):
            raise EngineError(f"A fork failed: {failed['error']['message']}")
        return [self.note(entry["sandbox"]) for entry in entries]

    def note(self, described: dict[str, str]) -> str:
        self.tokens[described["sandboxID"]] = described.get("envdAccessToken", "")
        return described["sandboxID"]

    async def run(self, sandbox: str, *argv: str) -> bytes:
        """The output of a command that must succeed."""
        data = await self.crucible("POST", f"/sandboxes/sbx_{sandbox}/exec", {"cmd": argv})
        output, position = [], 0
        while position < len(data):
            kind, size = HEADER.unpack_from(data, position)
            position += HEADER.size + size
            if kind == STDOUT:
                output.append(data[position - size : position])
            elif kind == EXIT and json.loads(data[position - size : position])["exit_code"]:
                raise EngineError(f"{argv[0]} failed: {data[-1000:]!r}")
        return b"".join(output)

    async def ask(self, sandbox: str, port: int, path: str) -> bytes:
        """A request to the guest's own server."""
        headers = {"E2b-Sandbox-Id": sandbox, "E2b-Sandbox-Port": str(port)}
        return await self.send("GET", self.address.e2b_url + path, headers=headers)

    async def kill(self, *sandboxes: str) -> None:
        await asyncio.gather(*(self.e2b("DELETE", f"/sandboxes/{name}") for name in sandboxes))

    async def clear(self) -> None:
        """Kill every sandbox."""
        while listed := await self.e2b("GET", "/v2/sandboxes"):
            await self.kill(*(sandbox["sandboxID"] for sandbox in listed))


@asynccontextmanager
async def _server(data_dir: Path, *flags: str) -> AsyncIterator[None]:
    options = f"--data-dir={data_dir}", "--port=0", "--crucible-port=0", "--log-level=warning"
    argv = sys.executable, "-m", "keiki", "serve", "--on-stop=kill", *options, *flags
    # In a session of its own, it sees Ctrl-C only as the orderly stop below.
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while True:
                with suppress(NotFoundError):
                    find_server(data_dir)
                    break
                if process.poll() is not None:
                    raise EngineError("The server did not start.", hint="Run: keiki doctor")
                await asyncio.sleep(0.05)
            yield
        finally:
            process.terminate()
