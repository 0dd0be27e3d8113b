"""Dialling a guest's own ports from inside its network."""

import asyncio
import socket
from collections.abc import Callable, Sequence

OpenSocket = Callable[[socket.AddressFamily, socket.SocketKind], socket.socket]
"""A new non-blocking socket on the guest's network. Raises OSError if the guest is not running."""

Place = tuple[socket.AddressFamily, str]

GUEST_IP = "169.254.0.21"
"""Every guest's address. Being link-local, it hides nothing that a guest could reach."""
GATEWAY_IP = "169.254.0.22"

# A server that binds `localhost` gets either one, depending on its runtime.
LOOPBACKS: Sequence[Place] = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
OUTWARD: Sequence[Place] = ((socket.AF_INET, GUEST_IP),)

_DIAL_SECONDS = 30


async def dial_guest(
    open_socket: OpenSocket, port: int, places: Sequence[Place] = (*LOOPBACKS, *OUTWARD)
) -> socket.socket:
    for family, host in places:
        guest = open_socket(family, socket.SOCK_STREAM)
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                await asyncio.get_running_loop().sock_connect(guest, (host, port))
            return guest
        except BaseException as error:
            guest.close()
            if isinstance(error, TimeoutError) or not isinstance(error, OSError):
                raise
    raise ConnectionRefusedError
