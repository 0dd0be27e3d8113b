"""A policy's egress, worked out. Sandboxes with equal reach share one chain of the firewall."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from keiki.network.perimeter import PUBLIC
from keiki.network.policy import Names, Network
from keiki.network.ranges import Ranges


@dataclass(frozen=True)
class Reach:
    """The perimeter applies on top of it."""

    addresses: Ranges
    hosts: frozenset[str]
    deep_wildcards: bool
    resolves_all: bool
    resolves_itself: bool
    """The guest may find its hosts' addresses without the DNS proxy seeing them."""
    intercepts: bool
    tunnels: bool
    """All its TCP goes through an egress proxy."""

    @cached_property
    def names(self) -> Names:
        return Names(self.hosts, deep=self.deep_wildcards)


@lru_cache(maxsize=64)
def reach_of(network: Network) -> Reach:
    by_default = ~Ranges.of(network.deny_cidrs) if network.full_egress else Ranges()
    allowed = Ranges.of(network.allow_cidrs)
    servers = network.dns_servers if network.allow_hosts else None
    return Reach(
        addresses=by_default | allowed | Ranges.of(servers or ()),
        hosts=frozenset(network.allow_hosts),
        deep_wildcards=network.deep_wildcards,
        # A name reaches its domain's owner, so a list of addresses must not open DNS.
        resolves_all=bool(by_default & PUBLIC) or not PUBLIC - allowed,
        resolves_itself=servers is not None,
        intercepts=bool(network.rules),
        tunnels=network.proxy is not None,
    )
