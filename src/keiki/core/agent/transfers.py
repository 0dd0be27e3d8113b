"""Uploads and lists that take more than one frame."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import TypeAdapter

from keiki.core.agent import replies
from keiki.core.agent.connection import Call, Connection
from keiki.core.agent.streams import CHUNKS_IN_FLIGHT
from keiki.errors import InvalidError
from keiki.guest.protocol import CHUNK, MAX_HEAD

Result = TypeVar("Result")

MAX_LIST_ITEMS = 250_000
MAX_LIST_BYTES = 96 << 20


async def _chunks(data: bytes | AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Whole chunks, then one that is shorter and may be empty."""
    gathered: list[memoryview] = []
    room = CHUNK
    async for piece in data if isinstance(data, AsyncIterable) else _only(data):
        view = memoryview(bytes(piece))
        while len(view) >= room:
            yield b"".join((*gathered, view[:room]))
            gathered, view, room = [], view[room:], CHUNK
        gathered.append(view)
        room -= len(view)
        if len(gathered) > 1024:
            gathered = [memoryview(b"".join(gathered))]
    yield b"".join(gathered)


async def _only(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def upload(
    connection: Connection,
    operation: str,
    arguments: Mapping[str, Any],
    data: bytes | AsyncIterable[bytes],
    shape: TypeAdapter[Result],
) -> Result:
    """The opening call carries the first chunk, so a small upload is one round trip."""
    opening: Call | None = None
    in_flight: deque[Call] = deque()
    try:
        async with connection.until_closed(), aclosing(_chunks(data)) as chunks:
            async for chunk in chunks:
                if opening:
                    operation, arguments = "next", {"handle": opening.number}
                last = len(chunk) < CHUNK
                call = connection.send(
                    operation, {**arguments, "last": last}, chunk, head_limit=MAX_HEAD
                )
                opening = opening or call
                in_flight.append(call)
                while len(in_flight) > (1 if last else CHUNKS_IN_FLIGHT):
                    await in_flight[0].result(replies.NOTHING)
                    in_flight.popleft()
            return await in_flight[0].result(shape)
    except BaseException:
        if opening:
            connection.release(opening)
        for call in in_flight:
            connection.cancel(call)
        raise


async def collect(
    connection: Connection,
    operation: str,
    arguments: Mapping[str, Any],
    shape: TypeAdapter[replies.Page[Result]],
) -> list[Result]:
    items: list[Result] = []
    size = 0
    call = opening = connection.send(operation, arguments, head_limit=MAX_HEAD)
    try:
        while True:
            page = await connection.finish(call, shape)
            items += page.items
            size += call.reply_size
            if len(items) > MAX_LIST_ITEMS or size > MAX_LIST_BYTES:
                raise InvalidError(
                    f"The list has over {MAX_LIST_ITEMS} entries or {MAX_LIST_BYTES >> 20} MiB",
                    hint="List a smaller folder, or to a smaller depth.",
                )
            if page.done:
                return items
            if not page.items:
                raise connection.reject("a list's page is empty")
            call = connection.send("next", {"handle": opening.number}, head_limit=MAX_HEAD)
    except BaseException:
        connection.release(opening)
        raise
