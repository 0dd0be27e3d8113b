"""Messages that make and read links, addresses, neighbours and routes."""

import errno
import socket
import struct
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address

from keiki.network import netlink
from keiki.network.netlink import CREATE, DUMP, attribute, message, nested

UNICAST, LOCAL, BROADCAST, ANYCAST, UNREACHABLE = 1, 2, 3, 4, 7

_NEW_LINK, _DELETE_LINK, _GET_LINK, _SET_LINK = 16, 17, 18, 19
_NEW_ADDRESS, _NEW_ROUTE, _GET_ROUTE, _NEW_NEIGHBOUR = 20, 24, 26, 28
_MAC, _NAME, _LINK_INFO, _FAMILIES, _GROUP, _NAMESPACE = 1, 3, 18, 26, 27, 28
_TX_QUEUES, _RX_QUEUES = 31, 32
_DESTINATION, _OUTPUT, _GATEWAY = 1, 4, 5
_UP = 0x1
_MAIN_TABLE, _STATIC, _PERMANENT = 254, 4, 0x80
_GLOBAL_SCOPE, _LINK_SCOPE = 0, 253
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP)

_LINK = struct.Struct("4xiII")
_ROUTE = struct.Struct("8BI")


@dataclass(frozen=True)
class End:
    """One end of a veth pair."""

    name: str
    mac: bytes
    index: int = 0
    group: int = 0
    namespace: int | None = None
    """A descriptor. Made in its place, an end need not be moved, which takes milliseconds."""

    def pack(self, flags: int) -> bytes:
        return b"".join(
            (
                _LINK.pack(self.index, flags, flags),
                attribute(_NAME, self.name),
                attribute(_MAC, self.mac),
                attribute(_GROUP, self.group),
                attribute(_TX_QUEUES, 1),
                attribute(_RX_QUEUES, 1),
                b"" if self.namespace is None else attribute(_NAMESPACE, self.namespace),
            )
        )


@dataclass(frozen=True)
class Route:
    destination: IPv4Network
    kind: int
    link: int


def add_pair(near: End, far: End) -> bytes:
    """The kernel lets only the near end start up."""
    info = nested(_LINK_INFO, attribute(1, "veth"), nested(2, attribute(1, far.pack(0))))
    return message(_NEW_LINK, CREATE, near.pack(_UP), info)


def delete_link(index: int) -> bytes:
    return message(_DELETE_LINK, 0, _LINK.pack(index, 0, 0))


def bring_up(index: int) -> bytes:
    return message(_SET_LINK, 0, _LINK.pack(index, _UP, _UP))


def await_carrier(index: int) -> bytes:
    """Asking for a link makes the kernel finish starting its queue, which it does lazily."""
    return message(_GET_LINK, 0, _LINK.pack(index, 0, 0))


def forgo_ipv6(index: int) -> bytes:
    """With no address, the link sends no solicitations."""
    no_address = nested(_FAMILIES, nested(socket.AF_INET6, attribute(8, b"\1")))
    return message(_SET_LINK, 0, _LINK.pack(index, 0, 0), no_address)


def set_group(index: int, group: int) -> bytes:
    return message(_SET_LINK, 0, _LINK.pack(index, 0, 0), attribute(_GROUP, group))


def add_address(index: int, address: IPv4Interface) -> bytes:
    head = struct.pack("4BI", socket.AF_INET, address.network.prefixlen, 0, _GLOBAL_SCOPE, index)
    own = address.ip.packed
    return message(_NEW_ADDRESS, CREATE, head, attribute(1, own), attribute(2, own))


def add_neighbour(index: int, address: IPv4Address, mac: bytes) -> bytes:
    """Learnt neighbours share one table of 1,024 for the whole host. Permanent ones are extra."""
    head = struct.pack("B3xiHBB", socket.AF_INET, index, _PERMANENT, 0, 0)
    return message(_NEW_NEIGHBOUR, CREATE, head, attribute(1, address.packed), attribute(2, mac))


def add_route(destination: IPv4Network, index: int = 0, via: IPv4Address | None = None) -> bytes:
    """With no link, the destination is unreachable."""
    scope = _LINK_SCOPE if index and not via else _GLOBAL_SCOPE
    kind = UNICAST if index else UNREACHABLE
    return message(
        _NEW_ROUTE,
        CREATE,
        _ROUTE.pack(
            socket.AF_INET, destination.prefixlen, 0, 0, _MAIN_TABLE, _STATIC, scope, kind, 0
        ),
        attribute(_DESTINATION, destination.network_address.packed),
        attribute(_OUTPUT, index) if index else b"",
        attribute(_GATEWAY, via.packed) if via else b"",
    )


def all_routes(sock: socket.socket) -> list[Route]:
    """The IPv4 routes of every table."""
    found = []
    for body in netlink.call(
        sock, message(_GET_ROUTE, DUMP, _ROUTE.pack(socket.AF_INET, *[0] * 8))
    ):
        head, fields = _ROUTE.unpack_from(body), netlink.attributes(body[_ROUTE.size :])
        destination = IPv4Network((fields.get(_DESTINATION, 0), head[1]))
        found.append(
            Route(destination, head[7], struct.unpack("I", fields.get(_OUTPUT, bytes(4)))[0])
        )
    return found


def is_local(address: IPv4Address | IPv6Address) -> bool:
    """Whether this host itself would receive what is sent there."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    head = _ROUTE.pack(family, address.max_prefixlen, *[0] * 7)
    with netlink.connect(netlink.ROUTE) as sock:
        try:
            (body,) = netlink.call(
                sock, message(_GET_ROUTE, 0, head, attribute(_DESTINATION, address.packed))
            )
        except OSError as error:
            if error.errno in _NO_ROUTE:
                return False
            raise
    return _ROUTE.unpack_from(body)[7] in (LOCAL, BROADCAST, ANYCAST)
