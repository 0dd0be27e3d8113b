"""A network namespace of the daemon's own, which holds the near end of every sandbox's link.

The host sees one link, however many sandboxes run. Nothing but the daemon holds the namespace, so
if the daemon dies all its links go too, and no guest reaches anything until it is wired again.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path
from typing import TypeVar

from keiki.network import guest_connections, namespaces, netlink, routes, ruleset
from keiki.network.guest import GATEWAY_IP, GUEST_IP
from keiki.network.nftables import Nftables
from keiki.network.routes import End

T = TypeVar("T")

UPLINK_END = End(ruleset.UPLINK, bytes.fromhex("026b65690002"))
FIRST_INDEX, LAST_INDEX = 256, (1 << 24) - 1
"""Of sandboxes' links. Each is also the address by which the router knows that sandbox."""

_LOOPBACK = 1
_GUEST_INDEX = 100  # Past the tunnel devices that some kernels put in every namespace.
_GUEST_MAC, _GATEWAY_MAC = bytes.fromhex("026b65690015"), bytes.fromhex("026b65690016")
_GUEST, _GATEWAY = IPv4Address(GUEST_IP), IPv4Address(GATEWAY_IP)
_ANYWHERE = IPv4Network("0.0.0.0/0")
_GUEST_SETUP = (
    routes.bring_up(_GUEST_INDEX),
    routes.add_address(_GUEST_INDEX, IPv4Interface(f"{GUEST_IP}/30")),
    routes.add_neighbour(_GUEST_INDEX, _GATEWAY, _GATEWAY_MAC),
    routes.add_route(_ANYWHERE, _GUEST_INDEX, _GATEWAY),
)
_SYSCTLS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/accept_source_route": 0,  # Inherited, it would name a second destination.
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    "ipv4/icmp_ratemask": 0,  # Every refusal is answered.
    "netfilter/nf_conntrack_tcp_loose": 0,  # Only a SYN starts a connection,
    "netfilter/nf_conntrack_tcp_be_liberal": 1,  # and a late segment does not end one.
}
_IPV6_OFF = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")


class Router:
    """One thread lives in the namespace and does all its work in order, since the kernel would
    serialise that anyway, and may make it wait. Only `run` and `close` are for the event loop.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "keiki-router")
        self._held = ExitStack()

    def run(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def close(self) -> None:
        await self.run(self._held.close)
        self._thread.shutdown()

    def open(self) -> None:
        namespaces.enter_new()
        self.namespace = namespaces.open_current()
        self._held.callback(os.close, self.namespace)
        self._routes = self._held.enter_context(netlink.connect(netlink.ROUTE))
        self._firewall = self._held.enter_context(closing(Nftables()))
        self._firewall.run(ruleset.BASE)
        netlink.call(self.connect_netfilter(), *ruleset.rewriting_rules())
        for name, value in _SYSCTLS.items():
            Path("/proc/sys/net", name).write_text(str(value))
        self._guest_setup: tuple[bytes, ...] = _GUEST_SETUP
        if _IPV6_OFF.exists():
            _IPV6_OFF.write_text("1")
            self._guest_setup = (routes.forgo_ipv6(_GUEST_INDEX), *_GUEST_SETUP)
        netlink.call(
            self._routes,
            routes.bring_up(_LOOPBACK),
            routes.add_address(_LOOPBACK, IPv4Interface(_GATEWAY)),
            routes.add_route(IPv4Network("0.0.0.0/8")),
        )

    def connect_netfilter(self) -> socket.socket:
        return self._held.enter_context(netlink.connect(netlink.NETFILTER))

    def bind(self, kind: socket.SocketKind, port: int) -> socket.socket:
        """A socket on the gateway's address."""
        sock = self._held.enter_context(socket.socket(socket.AF_INET, kind))
        sock.setblocking(False)
        sock.bind((GATEWAY_IP, port))
        return sock

    def change_rules(self, script: str) -> None:
        self._firewall.run(script)

    def route_through(self, own: IPv4Interface, host: IPv4Address, host_mac: bytes) -> None:
        index = socket.if_nametoindex(UPLINK_END.name)
        netlink.call(
            self._routes,
            routes.bring_up(index),
            routes.add_address(index, own),
            routes.add_neighbour(index, host, host_mac),
            routes.add_route(_ANYWHERE, index, host),
        )

    def wire(self, namespace: int, index: int, group: int, running: bool) -> None:
        """The link goes when either namespace does. Deleting it sooner would take milliseconds."""
        near = End(f"s{index}", _GATEWAY_MAC, index, group)
        far = End("eth0", _GUEST_MAC, _GUEST_INDEX, namespace=namespace)
        with namespaces.entered(namespace, self.namespace):
            if running:
                guest_connections.abort_all()
            guest = netlink.connect(netlink.ROUTE)
        with guest:
            if running:
                _call_unless_gone(guest, routes.delete_link(_GUEST_INDEX))
            netlink.call(self._routes, routes.add_pair(near, far))
            netlink.call(guest, *self._guest_setup)
        netlink.call(
            self._routes,
            routes.add_neighbour(index, _GUEST, _GUEST_MAC),
            routes.add_route(IPv4Network(index), index),
            routes.await_carrier(index),
        )

    def regroup(self, index: int, group: int) -> None:
        _call_unless_gone(self._routes, routes.set_group(index, group))

    def probe_half_closed(self, namespace: int) -> None:
        with namespaces.entered(namespace, self.namespace):
            guest_connections.probe_half_closed()


def _call_unless_gone(sock: socket.socket, request: bytes) -> None:
    try:
        netlink.call(sock, request)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
