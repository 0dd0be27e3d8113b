"""The Connect protocol, in JSON, on the shared route table."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from aiohttp import web
from pydantic import TypeAdapter

from keiki.api.common import (
    MAX_JSON_BYTES,
    Access,
    RouteTable,
    StatusError,
    parse_json,
    problem_of,
    write_parts,
)
from keiki.api.e2b.envd.access import Visit, by_token
from keiki.api.e2b.envd.errors import stream_error
from keiki.api.e2b.envd.framing import END_OF_STREAM, Payload, frame, frame_parts, read_frames
from keiki.core.agent import Stream
from keiki.errors import InvalidError

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

_STREAM_TYPE = "application/connect+json"
_KEEPALIVE_SECONDS = 90
_CLEAN_END = frame(b"{}", END_OF_STREAM)


async def _admit_json(request: web.Request) -> Visit:
    visit = await by_token(request)
    if request.content_type.startswith(("application/proto", "application/grpc")):
        raise StatusError(415, "this server speaks Connect in JSON only; send application/json")
    return visit


def unary(
    table: RouteTable, path: str, *, max_body: int = MAX_JSON_BYTES
) -> Callable[[Handler], Handler]:
    errors = (404, 409, 415, 502, 503, 507)
    return table.add(
        "POST", path, verb=Access.PUBLIC, admit=_admit_json, errors=errors, max_body=max_body
    )


def streaming(table: RouteTable, path: str) -> Callable[[Handler], Handler]:
    """For a handler that returns `respond(...)`."""
    return table.add(
        "POST",
        path,
        verb=Access.PUBLIC,
        admit=by_token,
        errors=(415, 502, 503),
        consumes=_STREAM_TYPE,
        produces=_STREAM_TYPE,
    )


async def messages(
    request: web.Request, adapter: TypeAdapter[T], max_bytes: int = MAX_JSON_BYTES
) -> AsyncIterator[T]:
    async for payload in read_frames(request.content, max_bytes):
        yield parse_json(payload, adapter)


async def only_message(request: web.Request, adapter: TypeAdapter[T]) -> T:
    incoming = messages(request, adapter)
    message = await anext(incoming, None)
    if message is None or await anext(incoming, None) is not None:
        raise InvalidError("this call takes exactly one message")
    return message


def _positive_header(request: web.Request, name: str) -> int | None:
    text = request.headers.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise InvalidError(f"the {name} header is not a whole number of at most 10 digits")
    return int(text) or None


def timeout_of(request: web.Request) -> float | None:
    milliseconds = _positive_header(request, "Connect-Timeout-Ms")
    return milliseconds and milliseconds / 1000


async def with_keepalives(
    request: web.Request, stream: Stream[T], timeout: float | None
) -> AsyncIterator[T | None]:
    """The stream's items, and None whenever it has been idle for as long as the client asked."""
    interval = _positive_header(request, "Keepalive-Ping-Interval") or _KEEPALIVE_SECONDS
    now = asyncio.get_running_loop().time
    deadline = now() + (timeout or float("inf"))
    # What has arrived goes out whole: the agent does not keep what was taken from the stream.
    while stream.ready or now() < deadline:
        if stream.ready:
            yield await anext(stream)
            continue
        try:
            async with asyncio.timeout_at(min(now() + interval, deadline)):
                item = await anext(stream)
        except StopAsyncIteration:
            return
        except TimeoutError:
            yield None
        else:
            yield item
    raise StatusError(504, "the call's deadline has passed")


async def respond(visit: Visit, replies: AsyncGenerator[Payload, None]) -> web.StreamResponse:
    """Send each reply as it comes. The status is 200 regardless: a failure is the last frame."""
    request = visit.request
    if request.content_type != _STREAM_TYPE:
        raise StatusError(415, f"the Content-Type of a stream must be {_STREAM_TYPE}")
    # A buffering proxy would hold back the start event, which clients wait for.
    response = web.StreamResponse(headers={"Content-Type": _STREAM_TYPE, "X-Accel-Buffering": "no"})
    last = _CLEAN_END
    try:
        async with aclosing(replies):
            async for reply in replies:
                # Not sooner: a client may stop sending its request once a reply has begun.
                await response.prepare(request)
                await write_parts(request, frame_parts(reply))
    except ConnectionError:
        return response
    except Exception as error:
        failure = stream_error(problem_of(error, request)).model_dump_json()
        last = frame(b'{"error":%b}' % failure.encode(), END_OF_STREAM)
    await response.prepare(request)
    await response.write_eof(last)
    return response
