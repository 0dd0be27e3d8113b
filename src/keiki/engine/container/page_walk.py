"""One pass over a checkpoint's pages: their checksums, and which of them its parent has too.

The sums are a stored format, one for each chunk of each region. A chunk is read once, for its sum
and for the disk, since the kernel may take back what a guest has freed between two reads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from keiki.engine.container import checksums, frames
from keiki.engine.container.checksums import CHUNK
from keiki.engine.container.frames import ABSENT, Mask
from keiki.engine.container.linux import PAGE
from keiki.engine.container.pages import Pages
from keiki.engine.container.regions import Inheritance, Region, inheritance

_PAGES = CHUNK // PAGE


@dataclass(frozen=True)
class Chunk:
    offset: int
    rows: "np.ndarray"
    held: Mask
    shared: Mask
    """A view of its region's."""


class Walk:
    def __init__(self, own: Pages, parent: Pages | None) -> None:
        self.own = own
        self.parent = parent
        self._starts = _first_chunks(own.stored.regions)
        self.sums = np.zeros(self._starts[-1], np.uint64)
        """Complete once the chunks of every region have been taken."""
        # Only loading a parent has checked its sums.
        self.inherited_sums: list[np.ndarray] = []
        if parent and parent.place == "zygote":
            sums = np.frombuffer(parent.stored.sums_file.read_bytes(), np.uint64)
            self.inherited_sums = np.split(sums, _first_chunks(parent.stored.regions)[1:])

    def __iter__(self) -> Iterator["RegionWalk"]:
        for index in range(len(self.own.contents)):
            yield RegionWalk(self, index, self.sums[self._starts[index] : self._starts[index + 1]])


class RegionWalk:
    def __init__(self, walk: Walk, index: int, sums: "np.ndarray") -> None:
        self._walk = walk
        self._index = index
        self._sums = sums
        ours = walk.own.contents[index].frames
        self._held = ours != ABSENT
        self._unread = _any_in_chunk(self._held)
        self._in_both = np.zeros_like(self._held)
        self.shared = np.zeros_like(self._held)
        """The pages that equal the parent's. Complete once the chunks have been taken."""
        self.front: Inheritance | None = None
        if parent := walk.parent:
            self.front = inheritance(walk.own.stored.regions[index], parent.stored.regions)
            if self.front:
                self._inherit(parent, self.front)

    def chunks(self) -> Iterator[Chunk]:
        """Those that have to be read."""
        own, parent = self._walk.own, self._walk.parent
        for number in np.flatnonzero(self._unread).tolist():
            offset, pages = number * CHUNK, slice(number * _PAGES, (number + 1) * _PAGES)
            held, shared = self._held[pages], self.shared[pages]
            rows = own.read(self._index, offset, held)
            self._sums[number] = checksums.of_chunk(rows.data)
            # A zygote was compared with its parent when it was made.
            if own.place == "guest" and (unsure := self._in_both[pages] & ~shared).any():
                assert parent and self.front
                theirs = parent.read(self.front.index, self.front.offset + offset, unsure)
                shared |= unsure & (rows == theirs).all(axis=1)
            yield Chunk(offset, rows, held, shared)

    def _inherit(self, parent: Pages, front: Inheritance) -> None:
        content, count = self._walk.own.contents[self._index], front.size // PAGE
        theirs = np.zeros_like(content.frames)
        theirs[:count] = parent.contents[front.index].frames[front.offset // PAGE :][:count]
        self._in_both = self._held & (theirs != ABSENT)
        if parent.place != "zygote":
            return
        self.shared = frames.same(content.frames, theirs)
        if front.offset % CHUNK:
            return
        equal = self.shared | (~self._held & (theirs == ABSENT))
        # The holes of a borrowing region stand for data, and the kernel may fill one with zeros.
        if content.unwritten is not None and not parent.stored.regions[front.index].borrowing:
            equal |= content.unwritten & self._in_both
        kept = np.flatnonzero(~_any_in_chunk(~equal)[: front.size // CHUNK])
        self._sums[kept] = self._walk.inherited_sums[front.index][front.offset // CHUNK + kept]
        self._unread[kept] = False
        self.shared |= self._held & np.repeat(~self._unread, _PAGES)[: len(self._held)]


def _first_chunks(regions: Sequence[Region]) -> list[int]:
    return [0, *accumulate(-(-region.size // CHUNK) for region in regions)]


def _any_in_chunk(pages: Mask) -> Mask:
    return np.logical_or.reduceat(pages, np.arange(0, len(pages), _PAGES))
