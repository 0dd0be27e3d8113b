"""The connections into one running machine."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from weakref import WeakSet

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from keiki.network.guest import LOOPBACKS, OUTWARD, OpenSocket, Place, dial_guest

MAX_CONNECTIONS = 1024
"""Requests at once into one sandbox, past which they wait, and as many WebSockets."""
MAX_HEAD_BYTES = 64 * 1024
_IDLE_SECONDS = 1  # Less than any common server waits, so that it never closes under a request.
_BUFFER_BYTES = 128 * 1024


class Door:
    """A pause ends a guest's sockets without a word, so a door must close with its machine."""

    def __init__(self, open_socket: OpenSocket, *, loopback: bool) -> None:
        self._open_socket = open_socket
        self._places = (*LOOPBACKS, *OUTWARD) if loopback else OUTWARD
        self._streams: set[asyncio.StreamWriter] = set()
        self.replies: WeakSet[aiohttp.ClientResponse] = WeakSet()
        """Closing the session alone would leave their readers waiting for ever."""
        self._room = asyncio.Semaphore(MAX_CONNECTIONS)
        connector = aiohttp.TCPConnector(
            limit=MAX_CONNECTIONS,
            keepalive_timeout=_IDLE_SECONDS,
            resolver=_Places(self._places),
            use_dns_cache=False,
            happy_eyeballs_delay=None,
            socket_factory=lambda info: open_socket(
                socket.AddressFamily(info[0]), socket.SOCK_STREAM
            ),
            ssl=False,
        )
        self.http = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            read_bufsize=_BUFFER_BYTES,
            max_line_size=MAX_HEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
        )

    @asynccontextmanager
    async def stream(
        self, port: int, *, tls: bool
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        async with self._room:
            reader, writer = await asyncio.open_connection(
                sock=await dial_guest(self._open_socket, port, self._places),
                ssl=_unverified() if tls else None,
                server_hostname="localhost" if tls else None,
                limit=MAX_HEAD_BYTES,
            )
            self._streams.add(writer)
            try:
                yield reader, writer
            finally:
                self._streams.discard(writer)
                writer.transport.abort()

    async def close(self) -> None:
        for writer in self._streams:
            writer.transport.abort()
        for reply in list(self.replies):
            if not reply.content.is_eof():
                reply.close()
        await self.http.close()


class _Places(AbstractResolver):
    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(hostname=host, host=address, port=port, family=kind, proto=0, flags=0)
            for kind, address in self._places
        ]

    async def close(self) -> None:
        pass


@cache
def _unverified() -> ssl.SSLContext:
    """The connection never leaves the guest's own network, and its certificate is its own."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
