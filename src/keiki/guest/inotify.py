"""The inotify calls. Imported on first use, since they map two more libraries into every copy."""

from __future__ import annotations

import _ctypes
import os
from _struct import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_EVENT = Struct("iIII")
_ffi: Any = _ctypes


class _Int(_ffi._SimpleCData):  # type: ignore[misc]
    _type_ = "i"


class _Function(_ffi.CFuncPtr):  # type: ignore[misc]
    _flags_ = _ffi.FUNCFLAG_CDECL | _ffi.FUNCFLAG_USE_ERRNO
    _restype_ = _Int


_libc = _ffi.dlopen(None)
_init, _add, _remove = (
    _Function(_ffi.dlsym(_libc, f"inotify_{name}")) for name in ("init1", "add_watch", "rm_watch")
)


def _checked(result: int, path: str | None = None) -> int:
    if result < 0:
        number = _ffi.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result


class Inotify:
    def __init__(self) -> None:
        self.fd = _checked(_init(os.O_NONBLOCK | os.O_CLOEXEC))

    def add(self, path: str, mask: int) -> int:
        return _checked(_add(self.fd, os.fsencode(path), mask), path)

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
