"""A jailed program's only way out. Every connection goes through the caller's `Dial`.

It speaks SOCKS, where one connection has one destination, so redirects, token servers and foreign
layers are each checked like the registry itself.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from keiki.errors import KeikiError

Dial = Callable[[str, int], Awaitable[socket.socket]]
"""Connects to a host and port, or raises a KeikiError if the daemon may not do so for a client."""

PROXY_ADDRESS = "127.255.255.254:1080"

_CHUNK = 1 << 20
_IDLE_SECONDS = 120
_NO_AUTHENTICATION = b"\x05\x00"
_CONNECTED, _REFUSED = (bytes([5, code, 0, 1, 0, 0, 0, 0, 0, 0]) for code in (0, 2))
_ADDRESSES = {1: (socket.AF_INET, 4), 4: (socket.AF_INET6, 16)}


class Gateway:
    def __init__(self, dial: Dial, local: tuple[str, int] | None) -> None:
        """Go never asks a proxy for loopback, so a registry there, `local`, gets a relay."""
        self._dial = dial
        self._local = local
        self.addresses = [PROXY_ADDRESS]
        if local:
            self.addresses.append(f"{local[0].replace('localhost', '127.0.0.1')}:{local[1]}")
        self.failure: KeikiError | OSError | None = None
        """Why the latest connection was not made."""

    async def serve(self, listeners: list[socket.socket]) -> None:
        """Until cancelled. `listeners` are on `addresses`."""
        async with asyncio.TaskGroup() as group:
            for listener, target in zip(listeners, (None, self._local), strict=False):
                listener.setblocking(False)
                group.create_task(self._accept(group, listener, target))

    async def _accept(
        self, group: asyncio.TaskGroup, listener: socket.socket, target: tuple[str, int] | None
    ) -> None:
        while True:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
            group.create_task(self._relay(client, target))

    async def _relay(self, client: socket.socket, target: tuple[str, int] | None) -> None:
        loop = asyncio.get_running_loop()
        with client, suppress(OSError, EOFError):
            place = target or await _read_request(client)
            try:
                server = await self._dial(*place)
            except (KeikiError, OSError) as error:
                self.failure = error
                await loop.sock_sendall(client, b"" if target else _REFUSED)
                return
            with server:
                server.setblocking(False)
                await loop.sock_sendall(client, b"" if target else _CONNECTED)
                requests = asyncio.create_task(_pump(client, server, None))
                try:
                    await _pump(server, client, _IDLE_SECONDS)
                finally:
                    requests.cancel()
                    await asyncio.wait([requests])


async def _read_request(client: socket.socket) -> tuple[str, int]:
    loop = asyncio.get_running_loop()

    async def take(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await loop.sock_recv(client, size - len(data))):
                raise EOFError
            data += more
        return data

    await take((await take(2))[1])
    await loop.sock_sendall(client, _NO_AUTHENTICATION)
    if (kind := (await take(4))[3]) in _ADDRESSES:
        family, size = _ADDRESSES[kind]
        host = socket.inet_ntop(family, await take(size))
    else:
        host = (await take((await take(1))[0])).decode("ascii", "replace")
    return host, int.from_bytes(await take(2))


async def _pump(source: socket.socket, sink: socket.socket, patience: float | None) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await asyncio.wait_for(loop.sock_recv(source, _CHUNK), patience):
            await loop.sock_sendall(sink, data)
            await asyncio.sleep(0)
        sink.shutdown(socket.SHUT_WR)
