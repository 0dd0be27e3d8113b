"""Downloads, streamed out of the guest."""

from urllib.parse import quote

from aiohttp import web

from keiki.api.common import Access, RouteTable, StatusError
from keiki.api.e2b.envd import errors
from keiki.api.e2b.envd.access import FileQuery, Visit, by_token_or_signature
from keiki.core.agent import AgentError, Download

routes = RouteTable(errors.HTTP)

_RAW = "application/octet-stream"
_SMALL_BYTES = 64 << 10
# This origin is the API's. A browser must never run a guest's file as a page or a script on it.
_HEADERS = {
    "Content-Type": _RAW,
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cache-Control": "no-store",
    "Accept-Ranges": "bytes",
}


@routes.add(
    "GET",
    "/files",
    verb=Access.PUBLIC,
    admit=by_token_or_signature,
    status=(200, 206),
    errors=(404, 416, 502, 503),
    produces=_RAW,
)
async def download_file(visit: Visit, query: FileQuery) -> web.StreamResponse:
    """A file's bytes, or one Range of them."""
    request, agent = visit.request, visit.agent
    response = web.StreamResponse(headers=_HEADERS)
    offset, limit = 0, None
    if (asked := _range(request)) is not None:
        async with await agent.read_file(query.path, user=visit.user, limit=0) as probe:
            size = probe.entry.size
        offset, end, _ = asked.indices(size)
        if offset >= end:
            raise StatusError(416, f"the range lies outside the file's {size} bytes")
        limit = end - offset
        response.set_status(206)
        response.headers["Content-Range"] = f"bytes {offset}-{end - 1}/{size}"
    elif request.headers.get("Accept-Encoding", "").strip().lower() == "gzip":
        # Every client lists gzip among others by default, and compressing is far slower than
        # sending. The SDKs' `gzip` option names it alone.
        response.enable_compression(web.ContentCoding.gzip)
    download = await agent.read_file(query.path, user=visit.user, offset=offset, limit=limit)
    async with download:
        name = quote(download.entry.name, safe="", errors="replace")
        response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
        await _send(request, response, download, limit or download.entry.size)
    return response


def _range(request: web.Request) -> "slice[int, int, int] | None":
    """HTTP lets a server answer any Range with the whole file, which suits the unusual ones."""
    if "Range" not in request.headers or "If-Range" in request.headers:
        return None
    try:
        return request.http_range
    except ValueError:
        return None


async def _send(
    request: web.Request, response: web.StreamResponse, download: Download, size: int
) -> None:
    # The kernel's own files misstate their size, so a small file is measured by reading it.
    head = b""
    while len(head) <= _SMALL_BYTES:
        if (chunk := await anext(download, None)) is None:
            response.content_length = len(head)
            await response.prepare(request)
            await response.write_eof(head)
            return
        head += chunk
    # A file that grows is sent as it was when opened.
    length = size if size >= len(head) else None
    response.content_length = length
    await response.prepare(request)
    sent, chunk = 0, head
    while chunk is not None:
        await response.write(chunk if length is None else chunk[: length - sent])
        sent += len(chunk)
        chunk = None if length is not None and sent >= length else await anext(download, None)
    if length is not None and sent < length:
        raise AgentError("the file shrank while it was being sent")
    await response.write_eof()
