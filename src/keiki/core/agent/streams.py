"""What the agent sends over time. Use each as `async with stream:`, or call `close`."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Self, TypeVar

from keiki.core.agent import replies
from keiki.core.agent.connection import Call, Connection
from keiki.core.agent.observation import Observation
from keiki.core.agent.types import Channel, Entry, Exit, FileEvent, Output
from keiki.errors import KeikiError
from keiki.guest.protocol import MAX_HEAD, MAX_RECORDS, RECORD

Item = TypeVar("Item")

CHUNKS_IN_FLIGHT = 4
_CHANNELS: tuple[Channel, ...] = ("stdout", "stderr", "pty")


class Stream(Generic[Item]):
    """An async iterator. A cancelled `anext` loses nothing, so it may run under a timeout."""

    def __init__(self, connection: Connection, opening: Call) -> None:
        self._connection = connection
        self._opening = opening
        self._requests: deque[Call] = deque()
        self._items: deque[Item] = deque()
        self._complete = False
        """The agent has nothing more to send."""
        self._closed = False

    @property
    def ready(self) -> bool:
        """Whether the next item has arrived already."""
        return bool(self._items)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while not self._items:
            if self._complete or self._closed:
                raise StopAsyncIteration
            try:
                await self._fetch()
            except KeikiError:
                if not self._closed:
                    self.close()
                    raise
        return self._items.popleft()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening. Safe to repeat."""
        if not self._closed:
            self._closed = True
            self._items.clear()
            while self._requests:
                self._connection.cancel(self._requests.popleft())
            self._release()

    async def _fetch(self) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        self._connection.release(self._opening)


class ProcessStream(Stream[Output | Exit]):
    """Output in pieces, then exactly one Exit. May raise OverrunError."""

    def __init__(
        self,
        connection: Connection,
        opening: Call,
        subscribed: replies.Subscribed,
        observation: Observation | None,
        explained: Callable[[Exit], Exit],
        *,
        timeout: float | None = None,
        kill_on_close: bool = False,
    ) -> None:
        super().__init__(connection, opening)
        self.pid = subscribed.pid
        self._offset = subscribed.offset
        """What the caller has taken. The agent keeps the rest for a later stream."""
        self._observation = observation
        self._explained = explained
        self._longest_silence = math.inf if timeout is None else timeout
        self._kill_on_close = kill_on_close
        self._finished = False
        connection.before_detach.add(self._give_back)
        if observation:
            observation.stream_opened()

    async def __anext__(self) -> Output | Exit:
        item = await super().__anext__()
        if isinstance(item, Output):
            self._offset += RECORD.size + len(item.view)
            if self._observation:
                self._observation.output(item, self._offset)
            if not self._items:
                # At once, since this also confirms: a fork must not repeat what was taken.
                with suppress(KeikiError):  # `_fetch` raises it.
                    self._request()
        else:
            self._finished = True
            if self._observation:
                self._observation.exited(item)
            self.close()
        return item

    def _give_back(self) -> None:
        """Confirm the part of a reply that was taken, and ask again for the rest."""
        if self._items:
            self._items.clear()
            with suppress(KeikiError):
                self._request()

    def _request(self) -> None:
        arguments = {"handle": self._opening.number, "offset": self._offset}
        call = self._connection.send("next", arguments, extra_time=self._longest_silence)
        self._requests.append(call)

    async def _fetch(self) -> None:
        if not self._requests:
            self._request()
        call = self._requests[0]
        exit = await call.result(replies.MAYBE_EXIT)
        # A dump keeps all that is unconfirmed, so a resume would repeat what was taken meanwhile.
        await self._connection.past_any_dump()
        if self._closed:
            return
        self._requests.clear()
        records, position = memoryview(call.body), 0
        while position + RECORD.size < len(records) and len(self._items) < MAX_RECORDS:
            channel, size = RECORD.unpack_from(records, position)
            if channel >= len(_CHANNELS) or not size:
                break
            start = position + RECORD.size
            position = start + size
            self._items.append(Output(_CHANNELS[channel], records[start:position]))
        if position != len(records) or not (records or exit):
            raise self._connection.reject("a command's output is malformed")
        if exit:
            self._items.append(self._explained(exit))

    def _release(self) -> None:
        self._connection.before_detach.discard(self._give_back)
        if self._observation:
            self._observation.stream_closed(self._finished)
        self._connection.release(
            self._opening, offset=self._offset, finished=self._finished, kill=self._kill_on_close
        )


class Download(Stream[bytes]):
    """A file's bytes. `entry.size` is only a hint: /proc says 0, and files change."""

    def __init__(
        self, connection: Connection, opening: Call, opened: replies.Opened, limit: int | None
    ) -> None:
        super().__init__(connection, opening)
        self.entry: Entry = opened.entry
        self._allowance = math.inf if limit is None else limit
        self._accept(opening, opened.done)

    async def _fetch(self) -> None:
        while len(self._requests) < CHUNKS_IN_FLIGHT:
            self._requests.append(self._connection.send("next", {"handle": self._opening.number}))
        done = await self._requests[0].result(replies.FLAG)
        if not self._closed:
            self._accept(self._requests.popleft(), done)

    def _accept(self, call: Call, done: bool) -> None:
        chunk, call.body = call.body, b""
        self._allowance -= len(chunk)
        if self._allowance < 0 or not (chunk or done):
            raise self._connection.reject("a file's chunk has the wrong size")
        if chunk:
            self._items.append(chunk)
        self._complete = done

    def _release(self) -> None:
        if not self._complete:
            super()._release()


class Watch(Stream[FileEvent]):
    """A folder's changes, without end. May raise OverrunError."""

    async def _fetch(self) -> None:
        if not self._requests:
            arguments = {"handle": self._opening.number}
            self._requests.append(
                self._connection.send("next", arguments, extra_time=math.inf, head_limit=MAX_HEAD)
            )
        events = await self._requests[0].result(replies.EVENTS)
        if not self._closed:
            self._requests.clear()
            self._items.extend(events)
