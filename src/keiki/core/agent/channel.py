"""Reading and closing a socket whose other end is hostile.

A guest can attach descriptors to its bytes. Whoever drops the last reference to one waits for it,
and a TCP socket with SO_LINGER can wait for ever. So none is ever dropped on the event loop.
"""

import fcntl
import os
import socket
import termios
import threading
from array import array
from collections.abc import Iterable

from keiki.guest.protocol import MAX_BODY, ProtocolError

_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(253 * 4)  # The kernel's most for one message.


def prepare(channel: socket.socket) -> None:
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_BODY)
    # Otherwise a read would discard an urgent byte, together with its descriptors.
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, True)


def receive(channel: socket.socket, size: int) -> bytes:
    data, attached, _, _ = channel.recvmsg(size, _ROOM_FOR_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC)
    if attached:
        _close_aside(array("i", attached[0][2]))
        raise ProtocolError("it sent descriptors")
    return data


def close(channel: socket.socket) -> None:
    channel.shutdown(socket.SHUT_RD)
    if any(fcntl.ioctl(channel, termios.FIONREAD, bytes(4))):
        _close_aside([channel.detach()])
    else:
        channel.close()


def _close_aside(descriptors: Iterable[int]) -> None:
    """The thread ends with the guest's network at the latest."""

    def close_all() -> None:
        for descriptor in descriptors:
            os.close(descriptor)

    threading.Thread(target=close_all, name="keiki-close", daemon=True).start()
