"""Takes a connection away from aiohttp, for an exchange that is not HTTP once it has started."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from aiohttp import web

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\n\r\n"
_READ_BYTES = 1 << 16
_LINGER_SECONDS = 10


class RawConnection(asyncio.StreamReaderProtocol):
    def __init__(self, transport: asyncio.Transport) -> None:
        self._reader = asyncio.StreamReader()
        super().__init__(self._reader)
        self._http = transport.get_protocol()
        transport.set_protocol(self)
        self.connection_made(transport)
        self._writer = asyncio.StreamWriter(
            transport, self, self._reader, asyncio.get_running_loop()
        )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._http.connection_lost(exc)  # aiohttp forgets the connection and cancels its handler.

    async def received(self) -> AsyncIterator[bytes]:
        while data := await self._reader.read(_READ_BYTES):
            yield data

    async def send(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def finish(self) -> None:
        """Closing with input unread would reset the connection, and could lose the last output."""
        if not self._writer.can_write_eof():  # TLS waits for the peer by itself.
            return
        self._writer.write_eof()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                async for _ in self.received():
                    pass


@contextmanager
def input_held(request: web.Request) -> Iterator[None]:
    """Leave what the client sends next in the kernel, away from the HTTP parser."""
    transport = _transport_of(request)
    transport.pause_reading()
    try:
        yield
    finally:
        transport.resume_reading()


@asynccontextmanager
async def hijacked(request: web.Request, head: bytes = _HEAD) -> AsyncIterator[RawConnection]:
    """Answer with `head`, and give the block the bare connection, which is closed afterwards."""
    transport = _transport_of(request)
    connection = RawConnection(transport)
    try:
        await connection.send(head)
        yield connection
        await connection.finish()
    finally:
        transport.close()


def _transport_of(request: web.Request) -> asyncio.Transport:
    if request.transport is None:
        raise ConnectionResetError("the client has gone")
    return request.transport
