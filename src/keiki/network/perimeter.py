"""The addresses that no client may reach through Keiki, less those that the operator opens."""

import asyncio
import errno
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from keiki.errors import ForbiddenError, InvalidError
from keiki.network.policy import Names, host_pattern, is_range
from keiki.network.ranges import EVERYTHING, Ranges
from keiki.network.routes import is_local

Address = IPv4Address | IPv6Address
Range = IPv4Network | IPv6Network

SETTING = "--allow-private"
_ATTEMPT_SECONDS = 10
# A client can name a slow domain, which must not hold up the threads that all else shares.
_LOOKUPS = ThreadPoolExecutor(32, "keiki-lookup")

PRIVATE = Ranges.of(
    (
        "10.0.0.0/8",
        "100.64.0.0/10",
        "172.16.0.0/12",
        "192.0.2.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
    )
)
"""Opened by any range that covers them."""
SENSITIVE = Ranges.of(
    (
        "127.0.0.0/8",
        "169.254.0.0/16",
        "192.0.0.0/24",
        "100.100.100.200",  # Alibaba's metadata service
        "168.63.129.16",  # Azure's platform services
    )
)
"""Opened, like the host's own addresses, only one at a time."""
UNUSABLE = Ranges.of(("0.0.0.0/8", "224.0.0.0/3"))
PUBLIC = EVERYTHING - PRIVATE - SENSITIVE - UNUSABLE

_GLOBAL_V6 = IPv6Network("2000::/3")
_RESERVED_V6 = tuple(map(IPv6Network, ("2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20")))
_SENSITIVE_V6 = tuple(map(IPv6Network, ("::1/128", "fe80::/10", "fd00:ec2::/32", "fd20:ce::/64")))
_CARRYING_V4 = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))


class Perimeter:
    """`opened` holds the operator's hosts, wildcards, addresses and ranges."""

    def __init__(self, opened: Iterable[str] = ()) -> None:
        entries = [entry.strip() for text in opened for entry in text.split(",") if entry.strip()]
        try:
            self._ranges = [ip_network(each, strict=False) for each in entries if is_range(each)]
            names = [_host(each) for each in entries if not is_range(each)]
        except ValueError as error:
            raise InvalidError(f"{SETTING}: {error}") from None
        self._addresses = {each.network_address for each in self._ranges if each.num_addresses == 1}
        self.names = Names(names, deep=True)

    def permits(self, address: Address, name: str | None = None) -> bool:
        """May a client reach `address`, which is what `name`, if given, resolved to?"""
        if isinstance(address, IPv6Address) and _within(address, _CARRYING_V4):
            address = IPv4Address(address.packed[12:])
        if address.is_multicast or address.is_unspecified or address in UNUSABLE:
            return False
        if address in self._addresses or (name is not None and name in self.names):
            return True
        if address in SENSITIVE or _within(address, _SENSITIVE_V6):
            return False
        return (is_public(address) or _within(address, self._ranges)) and not is_local(address)

    def closed_ranges(self, own: Ranges) -> Ranges:
        """What `permits` refuses over IPv4 without a name, given the host's `own` addresses."""
        closed = (PRIVATE - Ranges.of(self._ranges)) | SENSITIVE | own
        return (closed - Ranges.of(self._addresses)) | UNUSABLE

    async def resolve(self, host: str) -> list[str]:
        """The addresses of `host` that the daemon may dial for a client. Dial these, not the name.

        Raises ForbiddenError if all are closed, and socket.gaierror if it has none.
        """
        name = host.strip("[]").lower().removesuffix(".")
        found = await lookup(name)
        if permitted := [each for each in found if self.permits(ip_address(each), name)]:
            return permitted
        raise refusal(name, found[0])

    async def dial(self, host: str, port: int) -> socket.socket:
        """A connected non-blocking socket. Raises ForbiddenError as `resolve` does, or OSError."""
        return await dial_any(await self.resolve(host), port)


def refusal(name: str, address: str) -> ForbiddenError:
    subject = address if name == address else f"{name} resolves to {address}, which"
    return ForbiddenError(
        f"{subject} is private or the server's own",
        hint=f"The operator can open it with `keiki serve {SETTING} {name}`.",
    )


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        return address in _GLOBAL_V6 and not _within(address, _RESERVED_V6)
    return address in PUBLIC


async def lookup(name: str, family: int = socket.AF_UNSPEC) -> list[str]:
    ask = partial(socket.getaddrinfo, name, None, family, socket.SOCK_STREAM)
    try:
        places = await asyncio.get_running_loop().run_in_executor(_LOOKUPS, ask)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid name") from None
    return list(dict.fromkeys(str(place[4][0]) for place in places))


async def dial_any(addresses: Iterable[str], port: int) -> socket.socket:
    """Connect to the first that answers, without any check."""
    failure = OSError(errno.EHOSTUNREACH, "No address to connect to")
    for address in addresses:
        try:
            return await _dial(address, port)
        except OSError as error:
            failure = error
    raise failure


async def _dial(address: str, port: int) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        sock.setblocking(False)
        async with asyncio.timeout(_ATTEMPT_SECONDS):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    return sock


def _host(text: str) -> str:
    """A private host's name may be a single label."""
    name = text.lower().removesuffix(".")
    return name if name.replace("-", "").isalnum() else host_pattern(text)


def _within(address: Address, ranges: Iterable[Range]) -> bool:
    return any(address in each for each in ranges)
