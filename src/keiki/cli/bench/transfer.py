"""Uploads, downloads and command output, beside a bare copy over loopback into a file."""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from keiki.api.e2b.envd.framing import frame
from keiki.cli.bench.figures import MIB, Row, Samples
from keiki.cli.bench.rig import Rig

_SIZES = {"1 KB": 10**3, "1 GB": 10**9}
_GUEST_FILE = "/home/user/transferred"


async def rows(rig: Rig) -> AsyncIterator[Row]:
    for label, size in _SIZES.items():
        async for row in _rows_of_size(rig, label, size):
            yield row


async def _rows_of_size(rig: Rig, label: str, size: int) -> AsyncIterator[Row]:
    source, target = rig.folder / "source", rig.folder / "target"
    block = os.urandom(min(size, 10**6))
    with source.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
        os.fsync(file.fileno())
    sandbox = await rig.create()
    url, envd = f"{rig.address.e2b_url}/files?path={_GUEST_FILE}", rig.envd_headers(sandbox)

    async def upload() -> None:
        with source.open("rb") as file:

            async def chunks() -> AsyncIterator[bytes]:
                while chunk := file.read(MIB):
                    yield chunk

            kind = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
            await rig.send("POST", url, data=chunks(), headers=envd | kind)

    async def save(method: str, url: str, **options: Any) -> None:
        async with rig.http.request(method, url, raise_for_status=True, **options) as reply:
            with target.open("wb") as file:
                async for chunk, _ in reply.content.iter_chunks():
                    file.write(chunk)
                assert file.tell() >= size

    async def output() -> None:
        url = f"{rig.address.crucible_url}/sandboxes/sbx_{sandbox}/exec"
        headers = {"Authorization": f"Bearer {rig.key}"}
        await save("POST", url, json={"cmd": ["cat", _GUEST_FILE]}, headers=headers)

    async def e2b_output() -> None:
        message = json.dumps({"process": {"cmd": "cat", "args": [_GUEST_FILE]}}).encode()
        url, kind = f"{rig.address.e2b_url}/process.Process/Start", "application/connect+json"
        await save("POST", url, data=frame(message), headers=envd | {"Content-Type": kind})

    async def measure(work: Callable[[], Awaitable[None]]) -> Samples:
        samples = Samples()
        for _ in range(rig.runs):
            target.unlink(missing_ok=True)
            if work is upload:
                await rig.run(sandbox, "rm", "-f", _GUEST_FILE)
            await samples.time(work, 1 if size > MIB else 40)
        return samples

    bare = await measure(lambda: _bare_copy(source, target))
    ways = {
        f"Upload of {label}": upload,
        f"Download of {label}": lambda: save("GET", url, headers=envd),
        f"Output of {label} by crucible's exec": output,
        f"Output of {label} by E2B's base64 stream": e2b_output,
    }
    for name, work in ways.items():
        target_ratio = 2 if size > MIB else None
        yield Row(name, await measure(work), bare, "a bare loopback copy", target_ratio)
    source.unlink()
    target.unlink()


async def _bare_copy(source: Path, target: Path) -> None:
    def send() -> None:
        with socket.create_connection(server.getsockname()) as peer, source.open("rb") as file:
            peer.sendfile(file)

    def receive() -> None:
        buffer = memoryview(bytearray(MIB))
        with server.accept()[0] as peer, target.open("wb") as file:
            while count := peer.recv_into(buffer):
                file.write(buffer[:count])

    with socket.create_server(("127.0.0.1", 0)) as server:
        await asyncio.gather(asyncio.to_thread(send), asyncio.to_thread(receive))
