"""The few C calls that `os` lacks, without the weight of the `ctypes` package."""

from __future__ import annotations

import _ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ffi: Any = _ctypes
_library = _ffi.dlopen(None)


class _Int(_ffi._SimpleCData):  # type: ignore[misc]
    _type_ = "i"


class _Function(_ffi.CFuncPtr):  # type: ignore[misc]
    _flags_ = _ffi.FUNCFLAG_CDECL | _ffi.FUNCFLAG_USE_ERRNO
    _restype_ = _Int


def function(name: str) -> Any:
    return _Function(_ffi.dlsym(_library, name))


def checked(result: int, path: str | None = None) -> int:
    if result < 0:
        number = _ffi.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result
