"""One published TCP port."""

import asyncio
import socket
import struct
from contextlib import suppress
from functools import partial

from keiki.network.guest import LOOPBACKS, OpenSocket

_CHUNK_BYTES = 128 * 1024
_DIAL_SECONDS = 30
_ACCEPT_RETRY_SECONDS = 0.1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TcpForwarder:
    def __init__(
        self, listener: socket.socket, guest_port: int, open_socket: OpenSocket, limit: int
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._guest_port = guest_port
        self._open_socket = open_socket
        self._limit = limit
        self._connections: set[asyncio.Task[None]] = set()
        listener.listen(socket.SOMAXCONN)
        self._listen()

    def disconnect(self) -> None:
        for task in self._connections:
            task.cancel()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self.disconnect()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        if len(self._connections) >= self._limit:
            self._loop.remove_reader(self._listener)
            return
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            # Out of descriptors or memory. The listener stays readable, so step back.
            self._loop.remove_reader(self._listener)
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._listen)
            return
        client.setblocking(False)
        task = self._loop.create_task(self._serve(client))
        self._connections.add(task)
        task.add_done_callback(partial(self._finish, client))

    def _finish(self, client: socket.socket, task: asyncio.Task[None]) -> None:
        if task.cancelled() or task.exception():
            _reset_on_close(client)
        client.close()
        self._connections.discard(task)
        self._listen()

    async def _serve(self, client: socket.socket) -> None:
        with await self._dial() as guest:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._pump(client, guest))
                    group.create_task(self._pump(guest, client))
            except BaseException:
                _reset_on_close(guest)
                raise

    async def _dial(self) -> socket.socket:
        for family, host in LOOPBACKS:
            guest = self._open_socket(family, socket.SOCK_STREAM)
            try:
                async with asyncio.timeout(_DIAL_SECONDS):
                    await self._loop.sock_connect(guest, (host, self._guest_port))
                return guest
            except ConnectionRefusedError:
                guest.close()
            except BaseException:
                guest.close()
                raise
        raise ConnectionRefusedError

    async def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sink.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        while data := await self._loop.sock_recv(source, _CHUNK_BYTES):
            try:
                await self._loop.sock_sendall(sink, data)
            except ConnectionError:
                # The sink may have answered before it closed: let the other pump deliver that.
                return
            # Neither call yields while its socket is ready, and the loop serves everyone.
            await asyncio.sleep(0)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def _reset_on_close(sock: socket.socket) -> None:
    """A cut stream must not look like a complete one."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
