"""The wire protocol between the daemon and the agent.

Running agents are stored inside snapshots, so this is a stored format: a daemon meets agents of
every version that it has ever started. The header and the `adopt` call never change.

A frame is a header, a JSON head and a body of raw bytes. The daemon calls, and the agent answers
every call exactly once and sends nothing else. A stream is a handle, named by the call that opened
it, on which the daemon calls `next` when it has room for more. That is all the flow control.
"""

from __future__ import annotations

from _io import BytesIO
from _socket import MSG_NOSIGNAL
from _struct import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable, Iterator

VERSION = 1
ADDRESS = b"\0keiki-agent"

CALL = 1
"""The head is `[operation, arguments]`."""
CLOSE = 2
"""Cancels the call and closes its handle. The head holds arguments for the handle."""
DETACH = 3
"""The last frame of a connection. The agent sends what it has queued and closes its end."""
RESUME = 4
"""The first frame after DETACH. A connection that starts otherwise starts a new session."""
REPLY = 5
FAILURE = 6
"""The head is `[code, message]`."""

HEADER = Struct("<BQII")
"""Kind, call number, head length and body length."""
MAX_HEAD = 4 << 20
MAX_BODY = 1 << 20
CHUNK = 512 << 10
"""How much of a file one frame carries."""

CHANNELS = ("stdout", "stderr", "pty")
RECORD = Struct("<BI")
"""Precedes each piece of a command's output: its channel and its length."""
MAX_RECORD = MAX_BODY - 4096
"""A flood is read a whole pipe at a time, so that its writer never waits for the pipe's lock."""
MAX_RECORDS = 512
"""In one reply."""
_READ_AHEAD = 4096
_BULK = 128 << 10


class Refusal(Exception):
    """A call's failure. The daemon turns `code` into one of its errors."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class ProtocolError(Exception):
    """The peer sent what no correct peer would."""


class FrameParser:
    """Cuts a byte stream into frames, holding at most one frame's worth."""

    def __init__(self, head_limit: Callable[[int], int] = lambda _: MAX_HEAD) -> None:
        """`head_limit` is asked about each call number before any of the frame is kept."""
        self._head_limit = head_limit
        self._header: tuple[int, int, int, int] | None = None
        self._head: bytes | None = None
        self._partial = BytesIO()
        self._missing = HEADER.size
        self._in_bulk = False

    @property
    def read_size(self) -> int:
        """A read of this size takes a large body whole, which saves copying it."""
        return self._missing if self._in_bulk else max(self._missing, _READ_AHEAD)

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes, bytes]]:
        """Yields kind, call number, head and body."""
        position = 0
        while len(data) - position >= self._missing:
            end = position + self._missing
            part = data[position:end]
            position = end
            if self._partial.tell():
                self._partial.write(part)
                part, self._partial = self._partial.getvalue(), BytesIO()  # This does not copy.
            if self._header is None:
                self._header = _, number, head_size, body_size = HEADER.unpack(part)
                if head_size > self._head_limit(number) or body_size > MAX_BODY:
                    raise ProtocolError(f"a frame of {head_size + body_size} bytes is too large")
                self._missing = head_size
                self._in_bulk = body_size > _BULK
            elif self._head is None:
                self._head = part
                self._missing = self._header[3]
            else:
                frame = self._header[0], self._header[1], self._head, part
                self._header = self._head = None
                self._missing = HEADER.size
                yield frame
        self._partial.write(memoryview(data)[position:])
        self._missing -= len(data) - position


class Outbox:
    """Frames waiting for room in a non-blocking socket."""

    def __init__(self) -> None:
        self._buffers: list[bytes | memoryview] = []
        self.size = 0

    def put(self, kind: int, number: int, head: bytes = b"", *body: bytes) -> None:
        body_size = sum(map(len, body))
        self._buffers.append(HEADER.pack(kind, number, len(head), body_size) + head)
        self._buffers += filter(None, body)
        self.size += HEADER.size + len(head) + body_size

    def flush(self, connection: socket) -> bool:
        """Send what fits. True if nothing is left."""
        buffers = self._buffers
        while buffers:
            try:
                sent = connection.sendmsg(buffers[:64], (), MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            self.size -= sent
            whole = 0
            while whole < len(buffers) and sent >= len(buffers[whole]):
                sent -= len(buffers[whole])
                whole += 1
            del buffers[:whole]
            if sent:
                buffers[0] = memoryview(buffers[0])[sent:]
                return False
        return True
