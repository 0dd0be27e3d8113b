"""Ends a guest's outside connections that lead nowhere, so that no reader waits for ever.

Call these on a thread that is in the guest's network namespace.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from keiki.network import netlink
from keiki.network.guest import GUEST_IP

_LIST, _DESTROY = 20, 21
_CONNECTED, _HALF_CLOSED = 0b100100111110, 1 << 5  # Masks of TCP's states
_GUEST = socket.inet_aton(GUEST_IP)


def abort_all() -> None:
    with suppress(OSError), netlink.connect(netlink.SOCKETS) as kernel:  # Not every kernel can.
        for head, name in _leading_outside(kernel, _CONNECTED):
            with suppress(FileNotFoundError):
                netlink.call(kernel, netlink.message(_DESTROY, 0, head, name))


def probe_half_closed() -> None:
    """Make each connection that has sent its FIN, and waits for more, send an ACK.

    The router resets it if it is the source's. One that the copy has opened since goes on. The
    kernel does as much for each restored connection that is open both ways.
    """
    with suppress(OSError), netlink.connect(netlink.SOCKETS) as kernel:
        for head, name in _leading_outside(kernel, _HALF_CLOSED):
            peer = name[20:24] if head[0] == socket.AF_INET else name[32:36]
            with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
                raw.sendto(_stray_syn(peer, name[2:4] + name[:2]), (GUEST_IP, 0))


def _leading_outside(kernel: socket.socket, states: int) -> Iterator[tuple[bytes, bytes]]:
    """The head of a request about each, and its ports and addresses as the kernel names it."""
    for family in socket.AF_INET, socket.AF_INET6:
        head = struct.pack("BB2xI", family, socket.IPPROTO_TCP, states)
        for found in netlink.call(kernel, netlink.message(_LIST, netlink.DUMP, head, bytes(48))):
            name = found[4:52]
            source, destination = name[4:20], name[20:36]
            if _GUEST in (source[:4], source[12:]) and source != destination:
                yield head, name


def _stray_syn(peer: bytes, ports: bytes) -> bytes:
    """An open connection answers any SYN with an ACK (RFC 5961)."""
    addresses, segment = peer + _GUEST, ports + struct.pack(">8xBB2x", 5 << 4, 0x02)
    pseudo_header = addresses + struct.pack(">HH", socket.IPPROTO_TCP, 20)
    checksum = -int.from_bytes(pseudo_header + segment) % 0xFFFF
    header = struct.pack(">B7xBB2x", 0x45, 64, socket.IPPROTO_TCP) + addresses
    return header + segment + struct.pack(">H2x", checksum)
