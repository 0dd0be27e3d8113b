"""A guest's network namespace, from the outside."""

import fcntl
import os
import socket
import struct
from contextlib import suppress

from keiki.engine.container import linux
from keiki.engine.interface import Wiring

# Each guest gets a table of TCP sockets of its own. Listing them in the host's takes milliseconds.
_TCP_BUCKETS = 2048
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


def make_private() -> int:
    """A new namespace that has only loopback, to make guests from."""
    with (
        linux.opened("/proc/thread-self/ns/net", 0) as home,
        linux.entered(home, linux.CLONE_NEWNET),
    ):
        linux.unshare(linux.CLONE_NEWNET)
        raise_loopback()
        with suppress(FileNotFoundError):  # before Linux 6.1
            linux.write_text("/proc/sys/net/ipv4/tcp_child_ehash_entries", str(_TCP_BUCKETS))
        return linux.open_namespace(linux.CLONE_NEWNET)


def raise_loopback() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SET_FLAGS, _LOOPBACK_UP)
