"""One machine's connection to the router."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from ipaddress import IPv4Address

from keiki.errors import HostError
from keiki.network.chains import Chain, Chains
from keiki.network.policy import Network
from keiki.network.reach import reach_of
from keiki.network.router import FIRST_INDEX, LAST_INDEX, Router

MAX_CONNECTIONS = 1024
"""That one sandbox may have at once to the daemon's proxies."""
_REPORTS_PER_PERIOD = 50
_REPORT_PERIOD_SECONDS = 60


@dataclass
class Switchboard:
    """What all links share."""

    router: Router
    chains: Chains
    links: dict[str, "Link"] = field(default_factory=dict)
    """By the address that the router knows them by."""
    _last_index: int = FIRST_INDEX

    def next_index(self) -> int:
        """Not one that was used lately, whose connections the router may still remember."""
        while True:
            self._last_index = (
                self._last_index + 1 if self._last_index < LAST_INDEX else FIRST_INDEX
            )
            if str(IPv4Address(self._last_index)) not in self.links:
                return self._last_index


class Link:
    """Give `wire` to the engine, and `close` it when the machine has ended or failed to start."""

    def __init__(
        self, board: Switchboard, sandbox_id: str, network: Network, log: Callable[[str], None]
    ) -> None:
        self.sandbox_id = sandbox_id
        self.network = network
        self.on_close: list[Callable[[], object]] = []
        self._board = board
        self._log = log
        self._index = board.next_index()
        self._chain: Chain | None = None
        self.closed = False
        self._connections: dict[asyncio.Task[object], Callable[[], bool]] = {}
        self._reported: set[str] = set()
        self._period_end = 0.0

    @property
    def chain(self) -> Chain:
        assert self._chain
        return self._chain

    async def wire(self, namespace: int) -> None:
        """Give a namespace its link, with the policy in force from the start."""
        if self._chain:  # An earlier namespace failed to start, and its link may not have gone yet.
            self._unwire()
            self._index = self._board.next_index()
        await self._wire(namespace, running=False)

    async def rewire(self, namespace: int) -> None:
        """`wire` for a running machine of an earlier daemon. Its outside connections are ended."""
        await self._wire(namespace, running=True)

    async def probe(self, namespace: int) -> None:
        """Once a restored guest runs, reset the half-closed connections of its source."""
        await self._in_router(self._board.router.probe_half_closed, namespace)

    async def update(self, network: Network) -> None:
        """Change the policy, and cut the connections that it forbids. One call at a time."""
        board = self._board
        chain = await board.chains.take(reach_of(network))
        try:
            if self._chain and chain is not self._chain:
                known = self._chain.named.current().items()
                await chain.named.open({a: name for a, name in known if name in chain.reach.names})
                await board.router.run(board.router.regroup, self._index, chain.group)
            if self._chain:
                chain, self._chain = self._chain, chain
        finally:
            board.chains.give_back(chain)
        self.network = network
        for task, allowed in self._connections.items():
            if self._chain and not allowed():
                task.cancel()

    def close(self) -> None:
        self.closed = True
        self._unwire()
        for task in self._connections:
            task.cancel()
        while self.on_close:
            self.on_close.pop()()

    @contextmanager
    def serving(self, allowed: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Tie the current task to this link. An update that makes `allowed` false cancels it."""
        if len(self._connections) >= MAX_CONNECTIONS:
            self.report(f"refused a connection: it has {MAX_CONNECTIONS} through the proxy")
            raise ConnectionRefusedError
        task = asyncio.current_task()
        assert task
        self._connections[task] = allowed
        try:
            yield
        finally:
            del self._connections[task]

    def report(self, text: str) -> None:
        """Write to the sandbox's log, leaving out repeats and floods."""
        if (now := time.monotonic()) > self._period_end:
            self._reported.clear()
            self._period_end = now + _REPORT_PERIOD_SECONDS
        if text not in self._reported and len(self._reported) < _REPORTS_PER_PERIOD:
            self._reported.add(text)
            self._log(f"network: {text}")

    async def _wire(self, namespace: int, *, running: bool) -> None:
        board, router = self._board, self._board.router
        chain = await board.chains.take(reach_of(self.network))
        if self.closed:
            board.chains.give_back(chain)
            return
        self._chain = chain
        board.links[str(IPv4Address(self._index))] = self

        def work(own: int) -> None:
            try:
                router.wire(own, self._index, chain.group, running)
            except OSError as error:
                raise HostError(f"Cannot make the sandbox's link: {error.strerror}") from error

        await self._in_router(work, namespace)

    def _unwire(self) -> None:
        if self._chain:
            del self._board.links[str(IPv4Address(self._index))]
            self._board.chains.give_back(self._chain)
            self._chain = None

    async def _in_router(self, work: Callable[[int], None], namespace: int) -> None:
        # The caller's descriptor may be closed under the thread if this is cancelled.
        own = os.dup(namespace)
        done = self._board.router.run(work, own)
        done.add_done_callback(lambda _: os.close(own))
        await asyncio.shield(done)
