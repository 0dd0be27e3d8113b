"""The router's chains, one for each reach in use, and the addresses that names have opened."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, islice

from keiki.network import ruleset
from keiki.network.reach import Reach
from keiki.network.router import Router

MAX_NAMED_ADDRESSES = 16384
"""For each chain. One more replaces the oldest."""
_MAX_IDLE_CHAINS = 64

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Grant:
    name: str
    at: float
    done: asyncio.Future[None]


class NamedAddresses:
    """One of the router's sets, which the DNS proxy fills before it answers."""

    def __init__(self, router: Router, set_name: str) -> None:
        self._router = router
        self._set_name = set_name
        self._grants: dict[str, _Grant] = {}

    def current(self) -> dict[str, str]:
        """The name behind each address."""
        oldest = time.monotonic() - ruleset.NAMED_SECONDS
        return {address: grant.name for address, grant in self._grants.items() if grant.at > oldest}

    def name_of(self, address: str) -> str | None:
        grant = self._grants.get(address)
        return grant.name if grant else None

    async def open(self, names_by_address: Mapping[str, str]) -> None:
        now, grants = time.monotonic(), self._grants
        fresh = [
            address
            for address in names_by_address
            if (grant := grants.get(address)) is None
            or now - grant.at > ruleset.NAMED_SECONDS / 4
            or _failed(grant.done)
        ]
        if fresh:
            for address in fresh:
                grants.pop(address, None)
            stale = list(islice(grants, max(len(grants) + len(fresh) - MAX_NAMED_ADDRESSES, 0)))
            for address in stale:
                del grants[address]
            script = ruleset.renew(self._set_name, fresh, stale)
            done = self._router.run(self._router.change_rules, script)
            grants.update((each, _Grant(names_by_address[each], now, done)) for each in fresh)
        for done in {grants[each].done for each in names_by_address if each in grants}:
            await asyncio.shield(done)


@dataclass(eq=False)
class Chain:
    """Its users share what names have opened, so a copy may use an address its source looked up."""

    reach: Reach
    group: int
    ready: asyncio.Future[None]
    named: NamedAddresses
    users: int = 0


class Chains:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._groups = count(1)
        self._chains: dict[Reach, Chain] = {}
        self._idle: dict[Reach, Chain] = {}

    async def take(self, reach: Reach) -> Chain:
        chain = self._chains.get(reach)
        if chain is None or _failed(chain.ready):
            router, group = self._router, next(self._groups)
            ready = router.run(router.change_rules, ruleset.add_policy(group, reach))
            named = NamedAddresses(router, ruleset.named_set(group))
            chain = self._chains[reach] = Chain(reach, group, ready, named)
        self._idle.pop(reach, None)
        chain.users += 1
        try:
            await asyncio.shield(chain.ready)
        except BaseException:
            self.give_back(chain)
            raise
        return chain

    def give_back(self, chain: Chain) -> None:
        chain.users -= 1
        if chain.users or self._chains.get(chain.reach) is not chain:
            return
        self._idle[chain.reach] = chain
        while len(self._idle) > _MAX_IDLE_CHAINS:
            oldest = self._idle.pop(next(iter(self._idle)))
            del self._chains[oldest.reach]
            script = ruleset.delete_policy(oldest.group)
            self._router.run(self._router.change_rules, script).add_done_callback(_warn_if_failed)


def _failed(work: asyncio.Future[None]) -> bool:
    return work.done() and work.exception() is not None


def _warn_if_failed(work: asyncio.Future[None]) -> None:
    if _failed(work):
        logger.warning("An unused firewall chain stays: %s", work.exception())
