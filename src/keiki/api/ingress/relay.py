"""Passes one request to a guest's server and its answer back, holding neither whole."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from keiki.api.common.hijack import RawConnection, hijacked
from keiki.api.ingress import headers
from keiki.api.ingress.addressing import Target
from keiki.api.ingress.door import MAX_HEAD_BYTES, Door
from keiki.core import Sandbox

_STATUS_LINE = re.compile(r"HTTP/1\.[01] (101|[2-5][0-9]{2})(?: .*)?")
_HEADER_LINE = re.compile(r"([!#-'*+.^-`|~0-9A-Za-z-]+):[ \t]*([^\x00-\x08\x0a-\x1f]*)")
_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
_ENCODING = "Transfer-Encoding"
_CHUNK_BYTES = 256 * 1024
_UNTYPED = web.RequestKey("untyped", bool)


@dataclass(slots=True)
class Exchange:
    request: web.Request
    target: Target
    sandbox: Sandbox
    door: Door

    async def run(self) -> web.StreamResponse:
        request = self.request
        sent = headers.for_guest(request, self.target, self.sandbox)
        path = request.raw_path if request.raw_path[:1] == "/" else request.rel_url.raw_path_qs
        tls = self.target.port in self.sandbox.network.ingress.https_ports
        upgrade = request.headers.get("Upgrade", "").lower() == "websocket"
        if upgrade and request.method == "GET" and not request.body_exists:
            return await self._websocket(path, sent, tls)
        return await self._http(path, sent, tls)

    async def _http(self, path: str, sent: CIMultiDict[str], tls: bool) -> web.StreamResponse:
        request = self.request
        url = URL(
            f"{'https' if tls else 'http'}://localhost:{self.target.port}{path}", encoded=True
        )
        body = request.content if request.body_exists else None
        # Leaving early, as a dropped client makes this do, closes the guest's connection.
        async with self.door.http.request(
            request.method, url, headers=sent, data=body, allow_redirects=False
        ) as reply:
            self.door.replies.add(reply)
            if reply.status < 200 or (reply.content_length and _ENCODING in reply.headers):
                raise ValueError("the reply could be read in two ways")
            kept = headers.for_client(reply.headers, self.target)
            request[_UNTYPED] = "Content-Type" not in kept
            if reply.content_length and reply.content.is_eof() and request.method != "HEAD":
                whole = await reply.read()
                return web.Response(status=reply.status, headers=kept, body=whole)
            response = web.StreamResponse(status=reply.status, headers=kept)
            await response.prepare(request)
            while data := await reply.content.readany():
                await response.write(data)
            await response.write_eof()
            return response

    async def _websocket(self, path: str, sent: CIMultiDict[str], tls: bool) -> web.StreamResponse:
        """Frames pass as bytes, so extensions and subprotocols are the two ends' own business."""
        async with self.door.stream(self.target.port, tls=tls) as (reader, writer):
            sent.update(_UPGRADE)
            writer.write(_head(f"GET {path} HTTP/1.1", sent))
            status, received = _parse(await reader.readuntil(b"\r\n\r\n"))
            kept = headers.for_client(received, self.target)
            if status >= 200:
                size = int(kept.pop("Content-Length", "0"))
                body = await reader.readexactly(size) if size <= MAX_HEAD_BYTES else b""
                return web.Response(status=status, headers=kept, body=body)
            kept.update(_UPGRADE)
            head = _head("HTTP/1.1 101 Switching Protocols", kept)
            with suppress(OSError):
                async with hijacked(self.request, head) as client:
                    await _join(client, reader, writer)
        return web.Response(status=101)


async def keep_untyped(request: web.Request, response: web.StreamResponse) -> None:
    """aiohttp gives a reply that has no type one that makes browsers download it."""
    if request.pop(_UNTYPED, False):
        response.headers.pop("Content-Type", None)


async def _join(
    client: RawConnection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def inward() -> None:
        with suppress(OSError):
            async for data in client.received():
                writer.write(data)
                await writer.drain()
        writer.close()

    task = asyncio.create_task(inward())
    try:
        while data := await reader.read(_CHUNK_BYTES):
            await client.send(data)
    finally:
        task.cancel()
        await asyncio.wait([task])


def _head(first: str, fields: Mapping[str, str]) -> bytes:
    lines = (first, *(f"{name}: {value}" for name, value in fields.items()), "\r\n")
    return "\r\n".join(lines).encode(errors="surrogateescape")


def _parse(head: bytes) -> tuple[int, CIMultiDict[str]]:
    first, *lines = head.decode(errors="surrogateescape").split("\r\n")[:-2]
    status = _STATUS_LINE.fullmatch(first)
    fields = [(match[1], match[2]) for match in map(_HEADER_LINE.fullmatch, lines) if match]
    if not status or len(fields) != len(lines):
        raise ValueError("the reply is not HTTP")
    return int(status[1]), CIMultiDict(fields)
