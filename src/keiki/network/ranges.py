"""Sets of IPv4 addresses."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_network

_END = 1 << 32


@dataclass(frozen=True)
class Ranges:
    edges: tuple[int, ...] = ()
    """Rising. An even place starts a run, and an odd one is just past its end."""

    @classmethod
    def of(cls, entries: Iterable[object]) -> "Ranges":
        """From addresses and CIDR ranges, of which those for IPv6 are left out."""
        networks = (ip_network(str(entry), strict=False) for entry in entries)
        return cls._joining(
            (int(each[0]), int(each[-1]) + 1) for each in networks if each.version == 4
        )

    @classmethod
    def _joining(cls, runs: Iterable[tuple[int, int]]) -> "Ranges":
        edges: list[int] = []
        for start, end in sorted(runs):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            elif start < end:
                edges += start, end
        return cls(tuple(edges))

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __contains__(self, address: IPv4Address | IPv6Address) -> bool:
        return address.version == 4 and bisect_right(self.edges, int(address)) % 2 == 1

    def __or__(self, other: "Ranges") -> "Ranges":
        return self._joining((*self._runs(), *other._runs()))

    def __invert__(self) -> "Ranges":
        return self._joining(Ranges((0, *self.edges, _END))._runs())

    def __sub__(self, other: "Ranges") -> "Ranges":
        return ~(~self | other)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - ~other

    def __str__(self) -> str:
        return ", ".join(
            f"{IPv4Address(start)}-{IPv4Address(end - 1)}"
            if end - start > 1
            else str(IPv4Address(start))
            for start, end in self._runs()
        )

    def _runs(self) -> Iterator[tuple[int, int]]:
        return zip(self.edges[::2], self.edges[1::2], strict=True)


EVERYTHING = ~Ranges()
