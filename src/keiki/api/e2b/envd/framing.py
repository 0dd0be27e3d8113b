"""Connect's stream framing: a flag byte, a four-byte big-endian length, then JSON."""

import struct
from asyncio import IncompleteReadError
from collections.abc import AsyncIterator
from typing import Protocol

from keiki.errors import InvalidError

MESSAGE = 0
END_OF_STREAM = 2
_HEADER = struct.Struct(">BI")

Payload = bytes | tuple[bytes, ...]
"""A large one comes in parts, so that it is not copied."""


class Readable(Protocol):
    async def readexactly(self, n: int) -> bytes: ...


def frame_parts(payload: Payload, flags: int = MESSAGE) -> tuple[bytes, ...]:
    parts = (payload,) if isinstance(payload, bytes) else payload
    return _HEADER.pack(flags, sum(map(len, parts))), *parts


def frame(payload: Payload, flags: int = MESSAGE) -> bytes:
    return b"".join(frame_parts(payload, flags))


async def read_frames(source: Readable, max_bytes: int) -> AsyncIterator[bytes]:
    """Yield each message of a request. One that is too long is refused before it is read."""
    while True:
        try:
            flags, length = _HEADER.unpack(await source.readexactly(_HEADER.size))
        except IncompleteReadError as error:
            if error.partial:
                raise InvalidError("the request ended inside a frame's header") from None
            return
        if flags != MESSAGE:
            raise InvalidError(f"a frame has flags {flags}; only plain messages (0) are accepted")
        if length > max_bytes:
            raise InvalidError(f"a message has {length} bytes; the limit is {max_bytes}")
        try:
            payload = await source.readexactly(length)
        except IncompleteReadError:
            raise InvalidError("the request ended inside a message") from None
        yield payload
