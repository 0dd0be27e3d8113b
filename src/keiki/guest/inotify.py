"""The inotify calls."""

from __future__ import annotations

import os
from _struct import Struct

from keiki.guest.libc import checked, function

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_EVENT = Struct("iIII")
_init, _add, _remove = (function(f"inotify_{name}") for name in ("init1", "add_watch", "rm_watch"))


class Inotify:
    def __init__(self) -> None:
        self.fd = checked(_init(os.O_NONBLOCK | os.O_CLOEXEC))

    def add(self, path: str, mask: int) -> int:
        return checked(_add(self.fd, os.fsencode(path), mask), path)

    def remove(self, descriptor: int) -> None:
        """The kernel may have removed it already, with its folder."""
        _remove(self.fd, descriptor)

    def read(self) -> list[tuple[int, int, str]]:
        """Some of the waiting events: watch descriptor, mask and name."""
        try:
            return list(_parse(os.read(self.fd, 65536)))
        except BlockingIOError:
            return []


def _parse(data: bytes) -> Iterator[tuple[int, int, str]]:
    position = 0
    while position < len(data):
        descriptor, mask, _, size = _EVENT.unpack_from(data, position)
        position += _EVENT.size + size
        yield descriptor, mask, os.fsdecode(data[position - size : position].rstrip(b"\0"))
