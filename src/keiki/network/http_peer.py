"""One side of an intercepted connection: HTTP/1.1 over a stream, with or without TLS."""

import asyncio
import socket
import ssl
from typing import Self

import h11

_CHUNK_BYTES = 256 * 1024
_MAX_HEAD_BYTES = 256 * 1024
_HANDSHAKE_SECONDS = 30


class Peer:
    def __init__(
        self, http: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = http
        self.writer = writer
        self._reader = reader

    @classmethod
    async def of(
        cls, sock: socket.socket, tls: ssl.SSLContext | None, server_name: str | None = None
    ) -> Self:
        """Takes over `sock`. With `server_name` it leads to a server, and else to a client."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_CHUNK_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        timeout = _HANDSHAKE_SECONDS if tls else None
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if server_name:
            transport, _ = await loop.create_connection(
                lambda: protocol,
                sock=sock,
                ssl=tls,
                server_hostname=server_name if tls else None,
                ssl_handshake_timeout=timeout,
            )
        else:
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol, sock, ssl=tls, ssl_handshake_timeout=timeout
            )
        http = h11.Connection(h11.CLIENT if server_name else h11.SERVER, _MAX_HEAD_BYTES)
        return cls(http, reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    @property
    def reusable(self) -> bool:
        """Whether an exchange is complete, and another may follow."""
        done = self.http.our_state is self.http.their_state is h11.DONE
        return done and not self.writer.is_closing()

    @property
    def at_eof(self) -> bool:
        return self._reader.at_eof()

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        await self.write(b"".join(self.http.send(event) or b"" for event in events))

    async def read(self) -> bytes:
        return await self._reader.read(_CHUNK_BYTES)

    async def write(self, data: bytes) -> None:
        self.writer.write(data)
        await self.writer.drain()

    def abort(self) -> None:
        self.writer.transport.abort()
