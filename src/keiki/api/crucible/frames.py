"""exec's framing: a type byte, three zero bytes, a big-endian 32-bit length, and the payload."""

import struct
from collections.abc import Iterator

from keiki.errors import InvalidError

STDOUT, STDERR, EXIT, STDIN, STDIN_CLOSE = range(1, 6)
MAX_PAYLOAD = 65536

HEADER = struct.Struct(">BxxxI")


def frame(kind: int, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def pieces(kind: int, data: bytes | memoryview) -> Iterator[bytes | memoryview]:
    """Headers and payloads in turn, for `data` of any size."""
    for start in range(0, len(data), MAX_PAYLOAD):
        payload = memoryview(data)[start : start + MAX_PAYLOAD]
        yield HEADER.pack(kind, len(payload))
        yield payload


class FrameParser:
    """Finds the frames in a byte stream that arrives in arbitrary pieces."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each frame's type and payload. Raises InvalidError at an oversized header."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            kind, size = HEADER.unpack_from(buffer)
            if size > MAX_PAYLOAD:
                raise InvalidError(f"a frame of {size} bytes is over the limit of {MAX_PAYLOAD}")
            end = HEADER.size + size
            if len(buffer) < end:
                return
            payload = bytes(buffer[HEADER.size : end])
            del buffer[:end]  # A bytearray drops its head without moving the rest.
            yield kind, payload
