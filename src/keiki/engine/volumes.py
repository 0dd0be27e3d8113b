"""What the core asks of an engine for volumes: file systems that outlive machines."""

from collections.abc import AsyncIterable, AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from os import stat_result
from typing import Protocol

from keiki.errors import CapacityError

MAX_OWNER_ID = 65535


class VolumeFullError(CapacityError):
    """The volume has reached its size."""


@dataclass(frozen=True, kw_only=True)
class Mount:
    volume_id: str
    path: str


@dataclass(frozen=True)
class Hold:
    """Something on a volume that a checkpoint's processes need in order to run again."""

    volume_id: str
    path: str
    """As the guest sees it."""
    use: str
    """Completes "it is ...", such as "open for writing"."""
    shareable: bool
    """Whether two machines can both have it without spoiling it."""


@dataclass(frozen=True)
class Entry:
    path: str
    status: stat_result
    target: str | None = None
    """Of a symbolic link."""


@dataclass(frozen=True)
class Attributes:
    """None keeps what a file has, or gives a new one the default."""

    uid: int | None = None
    gid: int | None = None
    mode: int | None = None


class Files(Protocol):
    """A volume's tree. Paths and symbolic links resolve inside it.

    Calls raise NotFoundError, ConflictError, InvalidError or VolumeFullError.
    """

    async def stat(self, path: str) -> Entry: ...

    async def entries(self, path: str, depth: int) -> list[Entry]: ...

    async def make_folder(self, path: str, attributes: Attributes, *, force: bool) -> Entry:
        """With `force`, parents are made too, and the folder may exist."""

    async def change(self, path: str, attributes: Attributes) -> Entry: ...

    async def remove(self, path: str) -> None:
        """With all that is beneath it."""

    def reading(self, path: str) -> AbstractAsyncContextManager[tuple[int, AsyncIterator[bytes]]]:
        """A regular file's size and content."""

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], attributes: Attributes, *, force: bool
    ) -> Entry:
        """The file appears whole and durable, or not at all. `force` also replaces one."""


class VolumeStore(Protocol):
    async def create(self, volume_id: str, size: int) -> None: ...

    async def clone(self, source_id: str, volume_id: str) -> None:
        """A copy of one instant, even while machines write."""

    def claim(self, volume_id: str) -> None:
        """The caller has recorded a volume that it created or cloned."""

    def drop_unclaimed(self, recorded: Collection[str]) -> None:
        """Delete what a crash left between making a volume and recording it. Call at start."""

    async def grow(self, volume_id: str, size: int) -> None:
        """No machine may have it mounted. Raises ConflictError during a transfer."""

    async def delete(self, volume_id: str) -> None: ...

    def files(self, volume_id: str) -> Files: ...
