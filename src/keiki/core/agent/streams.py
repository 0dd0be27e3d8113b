"""What the agent sends over time. Use each as `async with stream:`, or call `close`."""

from typing import Generic, Self, TypeVar

from keiki.core.agent.types import Entry, Exit, FileEvent, Output

Item = TypeVar("Item")


class Stream(Generic[Item]):
    """An async iterator. A cancelled `anext` loses nothing, so it may run under a timeout."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening. Safe to repeat."""
        raise NotImplementedError


class ProcessStream(Stream[Output | Exit]):
    """Output in pieces of at most 64 KiB, then exactly one Exit. May raise OverrunError."""

    pid: int


class Download(Stream[bytes]):
    """A file's bytes. `entry.size` is only a hint: /proc says 0, and files change."""

    entry: Entry


class Watch(Stream[FileEvent]):
    """A folder's changes, without end. May raise OverrunError."""
