"""A guest's network namespace, from the outside."""

import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from keiki.engine.container import linux
from keiki.engine.interface import Wiring

_SET_FLAGS = 0x8914
_LOOPBACK_UP = struct.pack("16sH22x", b"lo", 0x1 | 0x8 | 0x40)


def open_socket(
    inside: int, family: socket.AddressFamily, kind: socket.SocketKind
) -> socket.socket:
    """`inside` is the namespace, or the pidfd of a process in it."""
    with linux.entered(inside, linux.CLONE_NEWNET):
        made = socket.socket(family, kind)
    made.setblocking(False)
    return made


async def prepare(pid: int, wiring: Wiring | None) -> None:
    with linux.opened(f"/proc/{pid}/ns/net", os.O_RDONLY) as namespace:
        with linux.entered(namespace, linux.CLONE_NEWNET):
            raise_loopback()
        if wiring:
            await wiring(namespace)


@contextmanager
def private() -> Iterator[None]:
    """Run the calling thread in a new namespace that has only loopback."""
    with (
        linux.opened("/proc/thread-self/ns/net", 0) as home,
        linux.entered(home, linux.CLONE_NEWNET),
    ):
        linux.unshare(linux.CLONE_NEWNET)
        raise_loopback()
        yield


def raise_loopback() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SET_FLAGS, _LOOPBACK_UP)
