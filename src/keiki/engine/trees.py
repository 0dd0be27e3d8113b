"""What the core asks of an engine to compare files.

A tree is the files of one checkpoint. It has a name that can be stored, and can be held for longer
than the checkpoint and its memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")

Names = tuple[str, ...]
"""An absolute path. Bytes that are not UTF-8 are surrogates, as in `os.fsdecode`."""


@dataclass(frozen=True, slots=True)
class Version:
    """A regular file, a symbolic link or an empty folder."""

    mode: int
    owner: tuple[int, int]
    size: int
    read: Callable[[], bytes]
    """The whole content, or a link's target."""


@dataclass(frozen=True, slots=True)
class Change:
    path: Names
    old: Version | None
    new: Version | None


@dataclass(frozen=True)
class Scope:
    top: Names
    skips: Callable[[Names], bool]
    """Whether to leave out a path and all that is beneath it."""
    seconds: float


class Trees(Protocol):
    def hold(self, tree: str) -> None:
        """Keep a tree that is held now, by a checkpoint or otherwise, until `drop`."""

    def drop(self, tree: str) -> None: ...

    async def compare(
        self, old: str, new: str, scope: Scope, consume: Callable[[Iterator[Change]], T]
    ) -> T:
        """Call `consume` on a worker thread, with the changes in the order of their paths.

        Raises NotFoundError if neither tree has `scope.top`, and InvalidError if time runs out.
        """
