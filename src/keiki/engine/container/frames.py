"""Where each page of a stretch of memory lives, as one number a page.

Two pages with the same known frame have the same bytes, without reading either. That holds for
page frames in RAM and for blocks on the pool, so one comparison serves both.
"""

import fcntl
import functools
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from keiki.engine.container import linux
from keiki.engine.container.linux import PAGE

Frames = NDArray[np.uint64]
Mask = NDArray[np.bool_]

ABSENT = np.uint64(0)
"""The page reads as zeros."""
UNKNOWN = np.uint64(1 << 63)
"""The page has content, and counts as different from every other."""

_PRESENT, _SWAPPED, _FILE, _GUARD, _EXCLUSIVE = (np.uint64(1 << b) for b in (63, 62, 61, 58, 56))
_FRAME = np.uint64((1 << 55) - 1)

_FIEMAP = 0xC020660B
_FIEMAP_HEAD = struct.Struct("QQIIII")
_EXTENT = struct.Struct("QQQ16xI12x")
_EXTENTS_PER_CALL = 512
_PLAIN_EXTENT_FLAGS = 0x1 | 0x2000  # last, shared


def pagemap_of(pid: int) -> AbstractContextManager[int]:
    return linux.opened(f"/proc/{pid}/pagemap", os.O_RDONLY)


def in_memory(pagemap: int, address: int, size: int) -> tuple[Frames, Mask]:
    """The frames of an anonymous mapping, and which of them no other process maps."""
    entries = np.empty(size // PAGE, np.uint64)
    if os.preadv(pagemap, [entries.data], address // PAGE * 8) != entries.nbytes:
        raise ProcessLookupError("the process has ended")
    frames = entries & _FRAME
    frames[((entries & _PRESENT) == 0) | (frames == 0)] = UNKNOWN
    # The huge zero page is flagged as a file's.
    empty = ((entries & (_PRESENT | _SWAPPED)) == 0) | ((entries & (_FILE | _GUARD)) != 0)
    frames[empty | (frames == _zero_frame())] = ABSENT
    return frames, (entries & _EXCLUSIVE) != 0


def on_disk(fd: int, offset: int, size: int) -> Frames:
    frames = np.zeros(size // PAGE, np.uint64)
    for start, block, length, flags in extents(fd, offset, offset + size):
        first, last = max(start, offset), min(start + length, offset + size)
        pages = slice((first - offset) // PAGE, -((offset - last) // PAGE))
        if flags & ~_PLAIN_EXTENT_FLAGS or (start | block | length) % PAGE:
            frames[pages] = UNKNOWN
        else:
            frames[pages] = np.arange(pages.stop - pages.start) + (block + first - start) // PAGE
    return frames


def same(these: Frames, those: Frames) -> Mask:
    equal: Mask = (these == those) & (these != UNKNOWN) & (these != ABSENT)
    return equal


def runs(mask: Mask) -> list[tuple[int, int]]:
    """The byte offset and size of each stretch of true pages."""
    if not mask.any():
        return []
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)) * PAGE
    return list(zip(edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist(), strict=True))


def extents(fd: int, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    buffer = bytearray(_FIEMAP_HEAD.size + _EXTENT.size * _EXTENTS_PER_CALL)
    while start < end:
        _FIEMAP_HEAD.pack_into(buffer, 0, start, end - start, 0, 0, _EXTENTS_PER_CALL, 0)
        fcntl.ioctl(fd, _FIEMAP, buffer)
        count = _FIEMAP_HEAD.unpack_from(buffer)[3]
        found = list(_EXTENT.iter_unpack(buffer[_FIEMAP_HEAD.size :][: count * _EXTENT.size]))
        yield from found
        start = found[-1][0] + found[-1][2] if count == _EXTENTS_PER_CALL else end


@functools.cache
def _zero_frame() -> np.uint64:
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as page:
        untouched = np.frombuffer(page, np.uint8)
        untouched.sum()
        address = untouched.ctypes.data
        del untouched
        with linux.opened("/proc/self/pagemap", os.O_RDONLY) as pagemap:
            entry = os.pread(pagemap, 8, address // PAGE * 8)
    return np.uint64(int.from_bytes(entry, "little")) & _FRAME
