"""Compares two files of the pool, reading neither their common blocks nor their common holes."""

import os
from collections.abc import Callable, Iterator

from keiki.engine.container import frames

_CHUNK = 1 << 20
_LAST, _UNWRITTEN, _SHARED = 0x1, 0x800, 0x2000
_HOLE = "hole"


def equal(first: int, second: int, size: int, check_time: Callable[[], None]) -> bool:
    for start, end in _unshared(first, second, size) if size > _CHUNK else [(0, size)]:
        for offset in range(start, end, _CHUNK):
            check_time()
            length = min(_CHUNK, end - offset)
            if os.pread(first, length, offset) != os.pread(second, length, offset):
                return False
    return True


def _unshared(first: int, second: int, size: int) -> Iterator[tuple[int, int]]:
    ours, theirs = _runs(first, size), _runs(second, size)
    start = our_end = their_end = 0
    our_place = their_place = None
    while start < size:
        if our_end <= start:
            our_end, our_place = next(ours)
        if their_end <= start:
            their_end, their_place = next(theirs)
        end = min(our_end, their_end, size)
        if our_place is None or our_place != their_place:
            yield start, end
        start = end


def _runs(fd: int, size: int) -> Iterator[tuple[int, object]]:
    """Where each run ends, and where on the disk it would begin at offset 0, if that is known."""
    position = 0
    for logical, physical, length, flags in frames.extents(fd, 0, size):
        if logical > position:
            yield logical, _HOLE
        position = logical + length
        plainly_shared = flags & ~(_LAST | _UNWRITTEN) == _SHARED
        yield position, physical - logical if plainly_shared else None
    yield size, _HOLE
