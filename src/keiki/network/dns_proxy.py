"""The DNS server at every guest's gateway, over UDP and TCP."""

import asyncio
import importlib
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from keiki.network.chains import NamedAddresses
from keiki.network.link import Link
from keiki.network.perimeter import Perimeter
from keiki.network.ruleset import DNS_RATE
from keiki.network.streams import Acceptor, receive

if TYPE_CHECKING:
    from keiki.network.resolver import Resolver

_MAX_QUERY_BYTES = 512
_MAX_STREAMS = 4096
_IDLE_SECONDS = 10
_BACKLOG_BYTES = 4 << 20
_SO_RCVBUFFORCE = 33


class DnsProxy:
    def __init__(
        self,
        datagrams: socket.socket,
        streams: socket.socket,
        links: Mapping[str, Link],
        perimeter: Perimeter,
        opened: NamedAddresses,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._datagrams = datagrams
        self._links = links
        self._perimeter = perimeter
        self._opened = opened
        self._resolver: Resolver | None = None
        self._loading = asyncio.Lock()
        self._queries: set[asyncio.Task[None]] = set()
        self._acceptor = Acceptor(streams, self._serve_stream, _MAX_STREAMS)
        datagrams.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BACKLOG_BYTES)
        self._loop.add_reader(datagrams, self._receive)

    def close(self) -> None:
        self._loop.remove_reader(self._datagrams)
        self._acceptor.close()
        for task in self._queries:
            task.cancel()

    async def resolver(self) -> "Resolver":
        async with self._loading:
            if self._resolver is None:
                module = await asyncio.to_thread(importlib.import_module, "keiki.network.resolver")
                self._resolver = module.Resolver(self._perimeter, self._opened)
        assert self._resolver
        return self._resolver

    def _receive(self) -> None:
        with suppress(OSError):
            query, peer = self._datagrams.recvfrom(_MAX_QUERY_BYTES)
            task = self._loop.create_task(self._serve_datagram(query, peer))
            self._queries.add(task)
            task.add_done_callback(self._queries.discard)

    async def _serve_datagram(self, query: bytes, peer: tuple[str, int]) -> None:
        if link := self._links.get(peer[0]):
            with suppress(OSError), link.serving():
                if reply := await (await self.resolver()).answer(link, query, stream=False):
                    self._datagrams.sendto(reply, peer)

    async def _serve_stream(self, client: socket.socket) -> None:
        link = self._links[client.getpeername()[0]]
        with link.serving():
            while 0 < (size := int.from_bytes(await _read(client, 2))) <= _MAX_QUERY_BYTES:
                query = await _read(client, size)
                if not (reply := await (await self.resolver()).answer(link, query, stream=True)):
                    return
                await self._loop.sock_sendall(client, len(reply).to_bytes(2) + reply)
                await asyncio.sleep(1 / DNS_RATE)  # The firewall's limit counts only packets.


async def _read(client: socket.socket, size: int) -> bytes:
    async with asyncio.timeout(_IDLE_SECONDS):
        return await receive(client, size)
