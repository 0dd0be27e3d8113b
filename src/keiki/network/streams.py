"""Accepting TCP connections, and joining two of them."""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache, partial

_CHUNK_BYTES = 512 * 1024
_ACCEPT_RETRY_SECONDS = 0.1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Acceptor:
    """Serves each connection in a task, and closes it: with a reset, if the task failed."""

    def __init__(
        self,
        listener: socket.socket,
        serve: Callable[[socket.socket], Coroutine[None, None, None]],
        limit: int,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._serve = serve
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


async def relay(client: socket.socket, server: socket.socket) -> None:
    """Copy both ways until both have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(_pump(client, server))
            group.create_task(_pump(server, client))
    except BaseException:
        _reset_on_close(server)
        raise


async def receive(sock: socket.socket, size: int) -> bytes:
    """Exactly that many bytes, or none if the stream ends first."""
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            return b""
        data += more
    return data


async def readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(sock.fileno(), loop.add_reader, loop.remove_reader)


async def _writable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(sock.fileno(), loop.add_writer, loop.remove_writer)


async def _ready(fd: int, watch: Callable[..., None], unwatch: Callable[[int], bool]) -> None:
    watch(fd, (ready := asyncio.Event()).set)
    try:
        await ready.wait()
    finally:
        unwatch(fd)


@cache
def _buffer_of(thread: int) -> memoryview:
    return memoryview(bytearray(_CHUNK_BYTES))


async def _pump(source: socket.socket, sink: socket.socket) -> None:
    """Takes from the source only what the sink has accepted, so a stalled peer holds no memory."""
    buffer = _buffer_of(threading.get_ident())
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sink.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    while True:
        try:
            if not (count := source.recv_into(buffer, 0, socket.MSG_PEEK)):
                break
        except BlockingIOError:
            await readable(source)
            continue
        try:
            sent = sink.send(buffer[:count])
        except BlockingIOError:
            await _writable(sink)
            continue
        except ConnectionError:
            # The sink may have answered before it closed: let the other pump deliver that.
            return
        source.recv_into(buffer, sent, socket.MSG_TRUNC)
        await (asyncio.sleep(0) if sent == count else _writable(sink))  # The loop serves everyone.
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _reset_on_close(sock: socket.socket) -> None:
    """A cut stream must not look like a complete one."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
