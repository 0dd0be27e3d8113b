"""Puts the router, the uplink and the proxies together, and hands out links."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TypeVar

from keiki.errors import HostError
from keiki.network import host_firewall, refusals, ruleset, uplink
from keiki.network.chains import Chains, NamedAddresses
from keiki.network.dns_proxy import DnsProxy
from keiki.network.link import Link, Switchboard
from keiki.network.perimeter import Perimeter
from keiki.network.policy import EgressProxy, Network
from keiki.network.proxy import Interceptor, Proxy
from keiki.network.ranges import Ranges
from keiki.network.router import Router
from keiki.network.streams import Acceptor
from keiki.network.uplink import Uplink

T = TypeVar("T")

_MAX_PROXIED = 65536
_REST_FACTOR, _MAX_REST_SECONDS = 10, 2
_POLL_SECONDS = 5

logger = logging.getLogger(__name__)


class Egress:
    def __init__(self, perimeter: Perimeter) -> None:
        """Use `open`."""
        self.interceptor_certificate: Callable[[], str] = str
        """Gives an authority, in PEM, for sandboxes that have header rules to trust."""
        self._perimeter = perimeter
        self._router = Router()
        self._board = Switchboard(self._router, Chains(self._router))
        self._host_thread = ThreadPoolExecutor(1, "keiki-uplink")
        self._closed_ranges = Ranges()

    @classmethod
    @asynccontextmanager
    async def open(cls, perimeter: Perimeter) -> AsyncIterator["Egress"]:
        """Leaving removes all that it made on the host. Raises HostError."""
        egress = cls(perimeter)
        async with AsyncExitStack() as stack:
            try:
                await egress._open(stack)
            except OSError as error:
                raise HostError(
                    f"Cannot set up the sandboxes' network: {error}",
                    hint="Keiki needs veth, nftables with NAT, and a writable /proc/sys/net.",
                ) from error
            yield egress

    def link(self, sandbox_id: str, network: Network, log: Callable[[str], None]) -> Link:
        return Link(self._board, sandbox_id, network, log)

    @property
    def interceptor(self) -> Interceptor | None:
        return self._proxy.interceptor

    @interceptor.setter
    def interceptor(self, interceptor: Interceptor | None) -> None:
        self._proxy.interceptor = interceptor

    def unseal_with(self, unseal: Callable[[EgressProxy], EgressProxy]) -> None:
        """It gives an egress proxy its password back for each login, or raises HostError."""
        self._proxy.unseal = unseal

    async def _open(self, stack: AsyncExitStack) -> None:
        router = self._router
        stack.callback(self._host_thread.shutdown)
        stack.push_async_callback(router.close)
        await router.run(router.open)
        await self._open_uplink(stack)
        await self._open_services(stack)
        stack.callback(self._close_links)

    async def _open_uplink(self, stack: AsyncExitStack) -> None:
        loop, router, changed = asyncio.get_running_loop(), self._router, asyncio.Event()
        way = await self._on_host(lambda: Uplink(router.namespace))
        stack.push_async_callback(self._remove, way)
        await router.run(router.route_through, way.router, way.host.ip, uplink.HOST_MAC)
        for sock in uplink.watch_host():
            stack.enter_context(sock)
            loop.add_reader(sock, _note_event, sock, changed)
            stack.callback(loop.remove_reader, sock)
        await self._settle(way)
        stack.callback(loop.create_task(self._keep_settled(way, changed)).cancel)

    async def _open_services(self, stack: AsyncExitStack) -> None:
        loop, router, links = asyncio.get_running_loop(), self._router, self._board.links
        dns = DnsProxy(
            await router.run(router.bind, socket.SOCK_DGRAM, ruleset.DNS_PORT),
            await router.run(router.bind, socket.SOCK_STREAM, ruleset.DNS_PORT),
            links,
            self._perimeter,
            NamedAddresses(router, ruleset.OPENED),
        )
        stack.callback(dns.close)
        self._proxy = Proxy(links, dns, self._perimeter)
        listener = await router.run(router.bind, socket.SOCK_STREAM, ruleset.PROXY_PORT)
        stack.callback(Acceptor(listener, self._proxy.serve, _MAX_PROXIED).close)
        reports = await router.run(router.connect_netfilter)
        refusals.subscribe(reports)
        loop.add_reader(reports, refusals.deliver, reports, links)
        stack.callback(loop.remove_reader, reports)

    async def _settle(self, way: Uplink) -> None:
        closed = self._perimeter.closed_ranges(await self._on_host(uplink.own_addresses))
        if closed != self._closed_ranges:
            await self._router.run(self._router.change_rules, ruleset.set_closed(closed))
            self._closed_ranges = closed
        await self._on_host(way.settle)

    async def _keep_settled(self, way: Uplink, changed: asyncio.Event) -> None:
        failed = False
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await changed.wait()
            if not (changed.is_set() or failed or host_firewall.uses_legacy()):
                continue
            changed.clear()
            start = time.monotonic()
            try:
                await self._settle(way)
                failed = False
            except (HostError, OSError) as error:
                if not failed:
                    logger.warning("Cannot follow a change to the host's network: %s", error)
                failed = True
            # Some hosts change a huge rule set all day.
            await asyncio.sleep(min(_REST_FACTOR * (time.monotonic() - start), _MAX_REST_SECONDS))

    async def _remove(self, way: Uplink) -> None:
        try:
            await self._on_host(way.remove)
        except (HostError, OSError) as error:
            logger.warning("The next start will remove the table %s: %s", way.name, error)

    def _close_links(self) -> None:
        for link in list(self._board.links.values()):
            link.close()

    def _on_host(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._host_thread, work)


def _note_event(sock: socket.socket, changed: asyncio.Event) -> None:
    with suppress(OSError):  # Drained, or overrun, which is news too.
        while sock.recv(1, socket.MSG_DONTWAIT):
            pass
    changed.set()
