"""Finds the server's name in the first bytes of a TLS or HTTP connection."""

import re

from keiki.network.policy import is_range

MAX_BYTES = 32 * 1024
TLS_HANDSHAKE = 0x16

_CLIENT_HELLO, _SERVER_NAME = 1, 0
_NAME = re.compile(rb"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_METHOD = re.compile(rb"[A-Z-]{1,32}(?: |\Z)")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_HOST = re.compile(rb"\nhost:[ \t]*([^\s:]*)(?::[0-9]*)?[ \t]*\r?(?=\n)")


class IncompleteError(Exception):
    """More bytes are needed to tell."""


def server_name(data: bytes) -> str | None:
    """In lowercase. None if it names no server, or is another protocol."""
    if not data:
        raise IncompleteError
    name = (_from_tls(data) if data[0] == TLS_HANDSHAKE else _from_http(data)) or b""
    name = name.lower().removesuffix(b".")
    if len(name) > 253 or not _NAME.fullmatch(name) or is_range(name.decode()):
        return None
    return name.decode()


def _from_http(data: bytes) -> bytes | None:
    if not (method := _METHOD.match(data)):
        return None
    if not (end := _BLANK_LINE.search(data)):
        raise IncompleteError
    # A server believes a whole URL over the Host header, and may believe either of two headers.
    head = data[: end.end()].lower()
    plain = head.count(b"\nhost:") == 1 and data[method.end()] in b"/*"
    return host[1] if plain and (host := _HOST.search(head)) else None


def _from_tls(data: bytes) -> bytes | None:
    handshake, offset = bytearray(), 0
    while len(handshake) < 4 + int.from_bytes(handshake[1:4]):
        end = offset + 5 + int.from_bytes(data[offset + 3 : offset + 5])
        if end > len(data):
            raise IncompleteError
        if data[offset] != TLS_HANDSHAKE:
            return None
        handshake += data[offset + 5 : end]
        offset = end
    if handshake[0] != _CLIENT_HELLO:
        return None
    rest = memoryview(handshake)[4 + 2 + 32 :]  # Past the header, the version and the random bytes
    for width in 1, 2, 1:  # The session, the ciphers and the compression methods
        rest = _split(rest, width)[1]
    extensions = _split(rest, 2)[0]
    while extensions:
        kind = int.from_bytes(extensions[:2])
        body, extensions = _split(extensions[2:], 2)
        if kind == _SERVER_NAME:
            return bytes(_split(body[3:], 2)[0])
    return None


def _split(data: memoryview, width: int) -> tuple[memoryview, memoryview]:
    """A field that starts with its length, and what follows it."""
    end = width + int.from_bytes(data[:width])
    return data[width:end], data[end:]
