"""Writes a reply's large pieces as they are. Joining and chunking would copy each byte twice."""

import os
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web
from aiohttp.http import StreamWriter

Parts = Sequence[bytes | memoryview]

_JOINED_UP_TO = 64 << 10
_MAX_PARTS = 1000


async def write_parts(request: web.BaseRequest, parts: Parts) -> None:
    """`write` for a prepared and uncompressed StreamResponse."""
    writer, transport, size = request.writer, request.transport, sum(map(len, parts))
    if (
        size <= _JOINED_UP_TO
        or not (isinstance(writer, StreamWriter) and writer.chunked)
        or transport is None
        or transport.is_closing()
        or transport.get_extra_info("sslcontext")
        or transport.get_write_buffer_size()
    ):
        await writer.write(b"".join(parts))
        return
    chunk, sent = [b"%x\r\n" % size, *parts, b"\r\n"], 0
    with suppress(OSError):  # The transport meets it again below, and knows what to do.
        sent = os.writev(transport.get_extra_info("socket").fileno(), chunk[:_MAX_PARTS])
    writer.output_size += size
    if rest := _without_first(sent, chunk):
        transport.write(rest)
        await writer.drain()


def _without_first(count: int, parts: Parts) -> bytes:
    for index, part in enumerate(parts):
        if count < len(part):
            return b"".join((memoryview(part)[count:], *parts[index + 1 :]))
        count -= len(part)
    return b""
