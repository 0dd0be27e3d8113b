"""Dialling through a client's SOCKS5 server (RFC 1928 and 1929)."""

import asyncio
import socket

from keiki.errors import ForbiddenError, InvalidError
from keiki.network.perimeter import Perimeter
from keiki.network.policy import EgressProxy, is_range
from keiki.network.streams import receive

_HANDSHAKE_SECONDS = 30
_VERSION, _CONNECT = 5, 1
_ANONYMOUS, _BY_PASSWORD = 0, 2
_IPV4, _NAME, _IPV6 = 1, 3, 4


async def check(perimeter: Perimeter, proxy: EgressProxy) -> None:
    """Raises InvalidError if the daemon could not dial it."""
    try:
        await perimeter.resolve(proxy.place[0])
    except ForbiddenError as error:
        raise InvalidError(f"the egress proxy {error.message}", hint=error.hint) from None
    except OSError as error:
        raise InvalidError(f"the egress proxy's host has no address: {error.strerror}") from None


async def dial(perimeter: Perimeter, proxy: EgressProxy, host: str, port: int) -> socket.socket:
    """`host` is an IPv4 address, or a name for the proxy to look up. Raises OSError."""
    try:
        sock = await perimeter.dial(*proxy.place)
    except ForbiddenError as error:
        raise PermissionError(f"{error.message}. {error.hint}") from None
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await _log_in(sock, proxy)
            await _connect(sock, host, port)
    except BaseException:
        sock.close()
        raise
    return sock


async def _log_in(sock: socket.socket, proxy: EgressProxy) -> None:
    methods = bytes((_ANONYMOUS, _BY_PASSWORD) if proxy.username else (_ANONYMOUS,))
    version, method = await _ask(sock, bytes((_VERSION,)) + _counted(methods), 2)
    if version != _VERSION:
        raise ConnectionError("it does not speak SOCKS5")
    if method not in methods:
        raise ConnectionError("it wants other credentials")
    if method == _BY_PASSWORD:
        login = b"\1" + _counted(proxy.username.encode()) + _counted(proxy.password.encode())
        if (await _ask(sock, login, 2))[1]:
            raise ConnectionError("it refused the username or password")


async def _connect(sock: socket.socket, host: str, port: int) -> None:
    kind, target = (
        (_IPV4, socket.inet_aton(host)) if is_range(host) else (_NAME, _counted(host.encode()))
    )
    request = bytes((_VERSION, _CONNECT, 0, kind)) + target + port.to_bytes(2)
    _, failure, _, kind, first = await _ask(sock, request, 5)
    if failure:
        raise ConnectionRefusedError(f"it answered with the SOCKS5 error {failure}")
    # The rest of the proxy's own address and port. What follows is the server's.
    await _ask(sock, b"", {_IPV4: 3, _IPV6: 15}.get(kind, first) + 2)


async def _ask(sock: socket.socket, request: bytes, size: int) -> bytes:
    await asyncio.get_running_loop().sock_sendall(sock, request)
    if not (reply := await receive(sock, size)):
        raise ConnectionError("it closed the connection")
    return reply


def _counted(data: bytes) -> bytes:
    return bytes((len(data),)) + data
