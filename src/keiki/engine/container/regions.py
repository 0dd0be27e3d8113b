"""A region is one private anonymous mapping of one process, held by a zygote."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from keiki.engine.container.linux import HUGE_PAGE, PAGE


@dataclass(frozen=True)
class Inheritance:
    """The front of a region that continues another, of the parent checkpoint or parent process."""

    index: int
    offset: int
    size: int


@dataclass(frozen=True)
class Borrowing:
    """A region that is restored as a part of its parent process's, with patches."""

    front: Inheritance
    patches: tuple[tuple[int, int], ...]
    """The offset and size of each stretch that differs. The region holds no other pages."""


@dataclass(frozen=True, order=True)
class Region:
    pid: int
    """In the guest."""
    start: int
    size: int
    borrowing: Borrowing | None = None


def lay_out(regions: Sequence[Region]) -> list[int]:
    """Each region's offset in a zygote's arena and in the file of stored pages: a stored format."""
    offsets, end = [], 0
    for region in regions:
        offset = end + PAGE  # the gap keeps the kernel from merging neighbours
        if region.size >= HUGE_PAGE:
            offset += (region.start - offset) % HUGE_PAGE
        offsets.append(offset)
        end = offset + region.size
    return offsets


def inheritance(region: Region, parents: Sequence[Region]) -> Inheritance | None:
    """Only the front can be inherited, because a region has to stay one mapping to be moved."""
    key = region.pid, region.start
    index = bisect.bisect_right(parents, key, key=lambda r: (r.pid, r.start)) - 1
    if index < 0 or (parent := parents[index]).pid != region.pid:
        return None
    offset = region.start - parent.start
    size = min(region.size, parent.size - offset)
    return Inheritance(index, offset, size) if size > 0 else None
