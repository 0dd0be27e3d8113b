"""A region is one private anonymous mapping of one process, held by a zygote."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from keiki.engine.container.linux import HUGE_PAGE, PAGE


@dataclass(frozen=True, order=True)
class Region:
    pid: int
    """In the guest."""
    start: int
    size: int
    premap_offset: int
    """How far into CRIU's staging area the restore puts it, on its way to `start`."""


@dataclass(frozen=True)
class Inheritance:
    """The front of a region that continues a region of the parent checkpoint."""

    index: int
    offset: int
    size: int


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
