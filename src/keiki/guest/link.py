"""The listening socket and the one connection from the daemon."""

from __future__ import annotations

import _socket
from _struct import unpack

from keiki.guest import heap, loop
from keiki.guest.protocol import (
    ADDRESS,
    CALL,
    CLOSE,
    DETACH,
    MAX_BODY,
    RESUME,
    FrameParser,
    Outbox,
    ProtocolError,
)
from keiki.guest.session import Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from keiki.guest.session import Operation


class Link:
    def __init__(self, operations: Mapping[str, Operation]) -> None:
        self._session = Session(operations, self._send)
        self._connection: _socket.socket | None = None
        self._parser = FrameParser()
        self._outbox = Outbox()
        self._held: Outbox | None = None
        """From DETACH to RESUME, answers wait here."""
        self._detaching = False
        self._listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._listener.setblocking(False)
        self._listener.bind(ADDRESS)
        self._listener.listen(128)
        loop.on_readable(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        fd, _ = self._listener._accept()  # type: ignore[attr-defined]
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
        credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        # Only a peer outside the sandbox's PID namespace has no PID in it.
        if unpack("iII", credentials)[0] != 0:
            connection.close()
            return
        if self._connection is not None:
            self._abandon()
        connection.setblocking(False)
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, MAX_BODY)
        self._connection = connection
        loop.on_readable(fd, self._receive)
        self._receive()

    def _receive(self) -> None:
        connection = self._connection
        assert connection is not None
        try:
            data = connection.recv(self._parser.read_size)
            if not data:
                raise ConnectionResetError
            for frame in self._parser.feed(data):
                self._handle(*frame)
                if self._connection is not connection:
                    break
        except BlockingIOError:
            pass
        except (OSError, ProtocolError):
            self._abandon()

    def _handle(self, kind: int, number: int, head: bytes, body: bytes) -> None:
        if self._held is not None:
            held, self._held = self._held, None
            if kind == RESUME:
                self._outbox = held
                self._flush()
                return
            self._session.end()
        if kind == CALL:
            self._session.call(number, head, body)
        elif kind == CLOSE:
            self._session.close(number, head)
        elif kind == DETACH:
            self._held = Outbox()
            self._detaching = True
            self._flush()
        else:
            raise ProtocolError(f"a frame of kind {kind} is out of place")

    def _send(self, kind: int, number: int, head: bytes, body: Sequence[bytes]) -> None:
        (self._held or self._outbox).put(kind, number, head, *body)
        if self._held is None:
            self._flush()

    def _flush(self) -> None:
        if self._connection is None:
            return
        try:
            flushed = self._outbox.flush(self._connection)
        except OSError:
            self._abandon()
            return
        if flushed and self._detaching:
            heap.release_free_pages()  # A dump follows as soon as the connection closes.
            self._disconnect()
        else:
            loop.on_writable(self._connection.fileno(), None if flushed else self._flush)

    def _disconnect(self) -> None:
        if self._connection is not None:
            loop.on_readable(self._connection.fileno(), None)
            loop.on_writable(self._connection.fileno(), None)
            self._connection.close()
        self._connection = None
        self._parser = FrameParser()
        self._outbox = Outbox()
        self._detaching = False

    def _abandon(self) -> None:
        """Frames may be lost, so the session cannot go on."""
        self._disconnect()
        self._held = None
        self._session.end()
