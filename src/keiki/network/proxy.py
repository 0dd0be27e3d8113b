"""The transparent proxy for ports 80 and 443, where one address may serve many owners' names.

It reads the name that the guest asks for, and dials that name itself. Only sandboxes with name
rules or header rules come here, and all the TCP of those with an egress proxy. All other traffic
stays in the kernel.
"""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address

from keiki.errors import HostError
from keiki.network import hello, refusals, socks
from keiki.network.dns_proxy import DnsProxy
from keiki.network.link import Link
from keiki.network.perimeter import Perimeter, dial_any
from keiki.network.policy import EgressProxy, HeaderRule, Names
from keiki.network.streams import readable, relay

_WEB_PORTS = (80, 443)
_HELLO_SECONDS = 30
_SO_ORIGINAL_DST = 80


@dataclass(frozen=True)
class Flow:
    """An allowed connection to a host that has header rules."""

    sandbox_id: str
    host: str
    port: int
    tls: bool
    tunnelled: bool
    """Whether it leaves through an egress proxy, which sees all that is not in TLS."""
    rules: tuple[HeaderRule, ...]
    """Those of the most specific pattern that matches."""
    client: socket.socket
    """Non-blocking, with nothing read from it. It is closed afterwards, so wrap a duplicate."""
    dial: Callable[[], Awaitable[socket.socket]]
    """Connects to `host`, whatever address the guest chose. Raises OSError."""
    report: Callable[[str], None]
    """Writes to the sandbox's log."""


Interceptor = Callable[[Flow], Awaitable[None]]
"""Serves a flow. It is cancelled when the sandbox stops, or its rules for that host change."""


class Proxy:
    def __init__(self, links: Mapping[str, Link], dns: DnsProxy, perimeter: Perimeter) -> None:
        self._links = links
        self._dns = dns
        self._perimeter = perimeter
        self.interceptor: Interceptor | None = None
        self.unseal: Callable[[EgressProxy], EgressProxy] = lambda proxy: proxy

    async def serve(self, client: socket.socket) -> None:
        link = self._links[client.getpeername()[0]]
        target = client.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
        port, address = struct.unpack_from(">H", target, 2)[0], IPv4Address(target[4:8])
        name, tls = link.chain.named.name_of(str(address)), False
        if web := port in _WEB_PORTS:
            name = None
            if link.chain.reach.hosts or link.chain.reach.intercepts:
                with link.serving():
                    name, tls = await _peek(client)
        rules, tunnel = _rules_for(link, name), link.network.proxy

        def by_name() -> bool:
            return name is not None and name in link.chain.reach.names

        def by_address() -> bool:
            return address in link.chain.reach.addresses

        def still_allowed() -> bool:
            same = _rules_for(link, name) == rules and link.network.proxy == tunnel
            return same and (by_name() or by_address())

        async def dial(hosts: list[str]) -> socket.socket:
            if tunnel and hosts:
                return await self._dial_through(tunnel, link, hosts[0], port)
            return await dial_any(hosts, port)

        async def dial_name() -> socket.socket:
            assert name
            if tunnel and by_name():
                return await dial([name])
            found = await (await self._dns.resolver()).addresses(link, name)
            found = [a for a in found if by_name() or IPv4Address(a) in link.chain.reach.addresses]
            return await dial(sorted(found, key=lambda each: each != str(address)))

        if not (by_name() or by_address()):
            asked = name or f"a connection that names no host, to {address}"
            link.report(f"refused {asked} on port {port}: {refusals.BY_POLICY}")
            raise ConnectionRefusedError
        with link.serving(still_allowed):
            if web and name and rules and self.interceptor:
                await self.interceptor(
                    Flow(
                        link.sandbox_id,
                        name,
                        port,
                        tls,
                        bool(tunnel),
                        rules,
                        client,
                        dial_name,
                        link.report,
                    )
                )
                return
            with await (dial([str(address)]) if by_address() else dial_name()) as server:
                await relay(client, server)

    async def _dial_through(
        self, tunnel: EgressProxy, link: Link, host: str, port: int
    ) -> socket.socket:
        try:
            return await socks.dial(self._perimeter, self._with_password(tunnel), host, port)
        except OSError as error:
            cause = str(error) or "it timed out"
            link.report(f"the egress proxy {tunnel.address} gave no way to {host}:{port}: {cause}")
            raise

    def _with_password(self, tunnel: EgressProxy) -> EgressProxy:
        try:
            return self.unseal(tunnel)
        except HostError as error:
            raise PermissionError(f"its password cannot be read. {error}") from None


def _rules_for(link: Link, name: str | None) -> tuple[HeaderRule, ...]:
    rules = link.network.rules
    pattern = name and Names((rule.host for rule in rules), deep=True).match(name)
    return tuple(rule for rule in rules if rule.host == pattern)


async def _peek(client: socket.socket) -> tuple[str | None, bool]:
    """The name that the client asks for, and whether it speaks TLS. Nothing is consumed."""
    data = b""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HELLO_SECONDS):
                while len(data) < hello.MAX_BYTES:
                    await readable(client)
                    before, data = data, client.recv(hello.MAX_BYTES, socket.MSG_PEEK)
                    if len(data) == len(before):
                        break
                    with suppress(hello.IncompleteError):
                        return hello.server_name(data), data[0] == hello.TLS_HANDSHAKE
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(data) + 1)
                    await asyncio.sleep(0.01)  # So that a trickle is not parsed byte by byte.
    finally:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return None, False
