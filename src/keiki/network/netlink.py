"""Netlink, packed by hand: a general library spends longer on a message than the kernel does."""

import os
import socket
import struct
from collections.abc import Iterator

ROUTE = 0
SOCKETS = 4
NETFILTER = 12

REQUEST = 0x1
ACK = 0x4
DUMP = 0x300
CREATE = 0x600
"""Fails if the thing exists."""
APPEND = 0xC00

_ERROR, _DONE = 2, 3
_NESTED = 0x8000
_KIND_MASK = 0x3FFF
_HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")
_BUFFER_BYTES = 64 * 1024


def connect(protocol: int, groups: int = 0) -> socket.socket:
    """It belongs for good to the network namespace of the calling thread."""
    sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    sock.bind((0, groups))
    return sock


def message(kind: int, flags: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEADER.pack(_HEADER.size + len(body), kind, REQUEST | flags, 0, 0) + body


def attribute(kind: int, value: bytes | str | int) -> bytes:
    """A number takes 32 bits in the host's order."""
    if isinstance(value, str):
        value = value.encode() + b"\0"
    elif isinstance(value, int):
        value = struct.pack("I", value)
    return _ATTRIBUTE.pack(4 + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def attributes(data: bytes) -> dict[int, bytes]:
    found, offset = {}, 0
    while offset < len(data):
        size, kind = _ATTRIBUTE.unpack_from(data, offset)
        found[kind & _KIND_MASK] = data[offset + 4 : offset + size]
        offset += size + -size % 4
    return found


def messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        size, kind = _HEADER.unpack_from(data, offset)[:2]
        yield kind, data[offset + _HEADER.size : offset + size]
        offset += size + -size % 4


def call(sock: socket.socket, *requests: bytes) -> list[bytes]:
    """Send them at once, and return the replies' bodies. Raises OSError for the first that failed.

    The kernel works inside `send`, and makes more of a dump inside each `recv`, so nothing waits.
    """
    sock.send(b"".join(requests))
    replies, failure = [], 0
    while True:
        try:
            data = sock.recv(_BUFFER_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            break
        for kind, body in messages(data):
            if kind in (_ERROR, _DONE):
                failure = failure or -struct.unpack_from("i", body)[0]
            else:
                replies.append(body)
    if failure:
        raise OSError(failure, os.strerror(failure))
    return replies
