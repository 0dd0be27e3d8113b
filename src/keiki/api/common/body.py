"""A request's body, decoded here because aiohttp takes a cut gzip stream for a whole one."""

import asyncio
import zlib
from collections.abc import AsyncIterable, AsyncIterator

from aiohttp import web

from keiki.errors import InvalidError

_GZIP = 16 + zlib.MAX_WBITS
_PIECE_BYTES = 256 << 10


def content_encoding(request: web.Request) -> str:
    return request.headers.get("Content-Encoding", "").lower() or "identity"


def body_chunks(request: web.Request) -> AsyncIterator[bytes]:
    match content_encoding(request):
        case "identity":
            return request.content.iter_any()
        case "gzip":
            return inflated(request.content.iter_any())
        case other:
            raise InvalidError(f"the Content-Encoding must be gzip or identity, not {other!a:.40}")


async def inflated(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The content of one or more gzip members, in bounded pieces however well it compresses."""
    inflater = zlib.decompressobj(_GZIP)
    async for data in chunks:
        while data:
            if inflater.eof:
                inflater = zlib.decompressobj(_GZIP)
            try:
                piece = inflater.decompress(data, _PIECE_BYTES)
            except zlib.error as error:
                raise InvalidError(f"the request body is not valid gzip: {error}") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                yield piece
            else:
                await asyncio.sleep(0)  # A run of empty members must not hold the event loop.
    if not inflater.eof:
        raise InvalidError("the request body ends before its gzip stream does")
