"""Moving the calling thread between network namespaces."""

import ctypes
import os
import socket

from keiki.network import netlink

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def open_current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def enter_new() -> None:
    _check(_libc.unshare(_CLONE_NEWNET))


def enter(namespace: int) -> None:
    _check(_libc.setns(namespace, _CLONE_NEWNET))


def netlink_in(namespace: int, home: int, protocol: int = netlink.ROUTE) -> socket.socket:
    """A socket in `namespace`, for a thread that lives in `home`."""
    enter(namespace)
    try:
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    finally:
        enter(home)


def _check(result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
