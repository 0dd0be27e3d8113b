"""The host's side: one link to the router, and forwarding for that link's traffic alone.

`settle` compares the host with what it should be and mends the difference, so one path serves a
start, a firewall's reload, a new VPN, and the leftovers of a server that was killed.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Interface, IPv4Network
from itertools import count
from pathlib import Path

from keiki.errors import HostError
from keiki.network import host_firewall, netlink, routes
from keiki.network.host_firewall import OURS, PREFIX
from keiki.network.ranges import Ranges
from keiki.network.router import UPLINK_END
from keiki.network.routes import End

HOST_MAC = bytes.fromhex("026b65690001")

# The top ends of the private ranges, which few networks get to.
_POOLS = ("10.254.252.0/22", "172.31.252.0/22", "192.168.252.0/22", "198.19.252.0/22")
_WIDEST_REAL_NETWORK = 8  # VPNs route 0.0.0.0/1 and the like to stand in for the default.
_ATTEMPTS = 5
_ROUTE_EVENTS = 0x10 | 0x1 | 1 << 23  # IPv4 addresses, links, and forwarding settings
_NFTABLES_EVENTS = 1 << 6


class Uplink:
    """Its methods block. Call one at a time, on a thread in the host's namespace."""

    def __init__(self, router_namespace: int) -> None:
        self._borrowed: set[str] = set()
        self._written = False
        with netlink.connect(netlink.ROUTE) as sock:
            number = _make_link(sock, replace(UPLINK_END, namespace=router_namespace))
            self.name = f"{PREFIX}{number}"
            self._index = socket.if_nametoindex(self.name)
            self.host, self.router = _free_addresses(routes.all_routes(sock), number)
            netlink.call(
                sock,
                routes.add_address(self._index, self.host),
                routes.add_neighbour(self._index, self.router.ip, UPLINK_END.mac),
            )
        with suppress(FileNotFoundError):
            Path(f"/proc/sys/net/ipv6/conf/{self.name}/disable_ipv6").write_text("1")

    def settle(self) -> None:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                return self._settle()
            except HostError:  # Another program may have changed what was just listed.
                if not attempts_left:
                    raise
        return None

    def remove(self) -> None:
        with netlink.connect(netlink.ROUTE) as sock, suppress(OSError):
            netlink.call(sock, routes.delete_link(self._index))
        found, live = host_firewall.survey(), _live_links()
        # A server that is still running guards these links itself, and gives them back in turn.
        guarded = {link for name in live for link in found.borrowed.get(name, ())}
        if not _forwards("all"):
            for link in self._borrowed - guarded:
                _set_forwarding(link, False)
        if self.name not in live:
            host_firewall.delete_table(self.name)
        host_firewall.settle_passes(found, None, live)

    def _settle(self) -> None:
        found, live = host_firewall.survey(), _live_links()
        links = set(_addressed_links())
        if _forwards("all"):
            self._borrowed = set()  # The operator has made it a router.
        else:
            # Linux forwards by the link that a packet arrives on, and replies may arrive on any.
            self._borrowed = self._borrowed.union(
                *found.borrowed.values(), (link for link in links if not _forwards(link))
            ) & {name for _, name in socket.if_nameindex()}
        current = self.name in found.intact and found.borrowed[self.name] == self._borrowed
        if not (current and self._written):
            host_firewall.write_table(self.name, self.router.ip, self._borrowed)
            self._written = True
        for link in (self.name, *self._borrowed):
            if not _forwards(link):
                _set_forwarding(link, True)
        for name in found.borrowed.keys() - live:
            host_firewall.delete_table(name)
        host_firewall.settle_passes(found, self.name, live)


def watch_host() -> tuple[socket.socket, socket.socket]:
    """Sockets that become readable when `settle` or `own_addresses` may have news."""
    return (
        netlink.connect(netlink.ROUTE, _ROUTE_EVENTS),
        netlink.connect(netlink.NETFILTER, _NFTABLES_EVENTS),
    )


def own_addresses() -> Ranges:
    kinds = (routes.LOCAL, routes.BROADCAST, routes.ANYCAST)
    # A transparent proxy's local default route is for marked packets only.
    return Ranges.of(
        route.destination
        for route in _routes()
        if route.kind in kinds and route.destination.prefixlen >= _WIDEST_REAL_NETWORK
    )


def _routes() -> list[routes.Route]:
    with netlink.connect(netlink.ROUTE) as sock:
        return routes.all_routes(sock)


def _make_link(sock: socket.socket, far: End) -> int:
    """The kernel gives a name to one server only, and frees it when that server dies."""
    for number in count():
        with suppress(FileExistsError):
            netlink.call(sock, routes.add_pair(End(f"{PREFIX}{number}", HOST_MAC), far))
            break
    return number


def _free_addresses(known: list[routes.Route], number: int) -> tuple[IPv4Interface, IPv4Interface]:
    taken = Ranges.of(
        r.destination for r in known if r.destination.prefixlen >= _WIDEST_REAL_NETWORK
    )
    for pool in map(IPv4Network, _POOLS):
        first = pool.network_address + 4 * number
        if first in pool and not Ranges.of([f"{first}/30"]) & taken:
            return IPv4Interface(f"{first + 1}/30"), IPv4Interface(f"{first + 2}/30")
    raise HostError(
        f"The host has routes into all of {', '.join(_POOLS)}.",
        hint="Keiki needs four addresses from one of them.",
    )


def _live_links() -> set[str]:
    return {name for _, name in socket.if_nameindex() if OURS.fullmatch(name)}


def _addressed_links() -> Iterator[str]:
    routed = {route.link for route in _routes()}
    for index, name in socket.if_nameindex():
        if index in routed and name != "lo" and not OURS.fullmatch(name) and '"' not in name:
            yield name


def _forwarding(link: str) -> Path:
    return Path("/proc/sys/net/ipv4/conf", link, "forwarding")


def _forwards(link: str) -> bool:
    try:
        return _forwarding(link).read_text().strip() != "0"
    except FileNotFoundError:
        return False


def _set_forwarding(link: str, on: bool) -> None:
    with suppress(FileNotFoundError):
        _forwarding(link).write_text(str(int(on)))
