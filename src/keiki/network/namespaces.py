"""Moving the calling thread between network namespaces."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def open_current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def enter_new() -> None:
    _check(_libc.unshare(_CLONE_NEWNET))


def enter(namespace: int) -> None:
    _check(_libc.setns(namespace, _CLONE_NEWNET))


@contextmanager
def entered(namespace: int, home: int) -> Iterator[None]:
    """For a thread that lives in `home`."""
    enter(namespace)
    try:
        yield
    finally:
        enter(home)


def _check(result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
