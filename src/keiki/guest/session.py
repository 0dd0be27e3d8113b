"""One client's calls and handles. A session outlives a detach, and ends with any other break."""

from __future__ import annotations

import errno

from keiki.guest import codec, loop
from keiki.guest.protocol import FAILURE, MAX_HEAD, REPLY, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
    from typing import Any, Protocol

    Operation = Callable[..., Awaitable[object]]

    class Handle(Protocol):
        @property
        def next(self) -> Operation: ...

        @property
        def close(self) -> Callable[..., None]: ...


_CODES = {
    errno.ENOENT: "path_not_found",
    errno.ENOSPC: "disk_full",
    errno.EDQUOT: "disk_full",
    errno.ENOMEM: "limit",
    errno.EMFILE: "limit",
    errno.ENFILE: "limit",
}
_PAGE_ITEMS = 256
_PAGE_BYTES = 256 << 10


class Call:
    """What every operation gets first, before the call's own arguments."""

    def __init__(self, handles: dict[int, Handle], number: int, body: bytes) -> None:
        self._handles = handles
        self.number = number
        """The handle that this call opens or continues."""
        self.body = body
        self.reply_body: Sequence[bytes] = ()

    def keep(self, handle: Handle) -> None:
        self._handles[self.number] = handle

    def release(self) -> None:
        if handle := self._handles.pop(self.number, None):
            handle.close()


class Pages:
    """A list of any length, sent a page at a time."""

    def __init__(self, items: Iterator[object]) -> None:
        self._items = items

    async def open(self, call: Call) -> object:
        call.keep(self)
        return await self.next(call)

    async def next(self, call: Call) -> object:
        page: list[object] = []
        size = 0
        for item in self._items:
            page.append(item)
            size += len(codec.encode(item))
            if len(page) >= _PAGE_ITEMS or size >= _PAGE_BYTES:
                return {"items": page, "done": False}
        call.release()
        return {"items": page, "done": True}

    def close(self) -> None:
        pass


class Session:
    def __init__(
        self,
        operations: Mapping[str, Operation],
        send: Callable[[int, int, bytes, Sequence[bytes]], None],
    ) -> None:
        self._operations = operations
        self._send = send
        self._tasks: dict[int, loop.Task] = {}
        self._handles: dict[int, Handle] = {}

    def call(self, number: int, head: bytes, body: bytes) -> None:
        self._tasks[number] = task = loop.Task(self._answer(number, head, body))
        task.step()

    def close(self, number: int, head: bytes) -> None:
        if task := self._tasks.pop(number, None):
            task.cancel()
            self._send(FAILURE, number, codec.encode(["closed", "The call was cancelled"]), ())
        if handle := self._handles.pop(number, None):
            handle.close(**codec.decode(head))

    def end(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()
        while self._handles:
            self._handles.popitem()[1].close()

    async def _answer(self, number: int, head: bytes, body: bytes) -> None:
        call = Call(self._handles, number, body)
        try:
            kind, reply = REPLY, codec.encode(await self._dispatch(call, *codec.decode(head)))
            if len(reply) > MAX_HEAD:
                raise Refusal("invalid", f"The answer is larger than {MAX_HEAD >> 20} MiB")
        except Exception as error:
            call.release()
            code, message = explain(error)
            kind, reply, call.reply_body = FAILURE, codec.encode([code, message[:8192]]), ()
        del self._tasks[number]
        self._send(kind, number, reply, call.reply_body)

    def _dispatch(self, call: Call, name: str, arguments: dict[str, Any]) -> Awaitable[object]:
        if name == "next":
            call.number = arguments.pop("handle")
            if call.number not in self._handles:
                raise Refusal("closed", "The stream is closed")
            return self._handles[call.number].next(call, **arguments)
        if name not in self._operations:
            raise Refusal("invalid", f"This sandbox's agent is too old to know '{name}'")
        return self._operations[name](call, **arguments)


def explain(error: Exception) -> tuple[str, str]:
    """A failure's code and message."""
    if isinstance(error, Refusal):
        return error.code, str(error)
    if isinstance(error, OSError):
        paths = " to ".join(f"'{path}'" for path in (error.filename, error.filename2) if path)
        message = f"{error.strerror}: {paths}" if paths else str(error.strerror)
        return _CODES.get(error.errno or 0, "path"), message
    if isinstance(error, MemoryError):
        return "limit", "The sandbox is out of memory"
    if isinstance(error, ValueError | OverflowError):
        return "invalid", f"Invalid argument: {error}"
    return "internal", f"The agent failed: {error!r}"
