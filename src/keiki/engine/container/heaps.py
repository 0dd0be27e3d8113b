"""Reads a frozen process's memory, starting where the C library puts small allocations."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from keiki.engine.container import frames, linux
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.regions import Region

Words = NDArray[np.uint64]

_CHUNK = 1 << 20
_OVERLAP = 32  # for a structure that lies across two chunks
_MAX_AREA = 64 << 30
_MALLOC_ARENA = 64 << 20


class Search:
    """Reads at most `each` bytes of a process, and `in_all` of a guest, whose pause it prolongs."""

    def __init__(self, each: int, in_all: int) -> None:
        self._each = each
        self._left = in_all

    def words(self, process: GuestProcess, *, only_heaps: bool) -> Iterator[tuple[int, Words]]:
        """Addresses, and what is at each."""
        heaps = {line.partition("-")[0] for line in process.maps.splitlines() if "[heap]" in line}

        def rank(area: Region) -> int:
            return 0 if f"{area.start:08x}" in heaps else 2 if area.start % _MALLOC_ARENA else 1

        areas = [area for area in process.anonymous_areas() if rank(area) < 2 or not only_heaps]
        floor = max(self._left - self._each, 0)
        with (
            frames.pagemap_of(process.host_pid) as pagemap,
            linux.opened(f"/proc/{process.host_pid}/mem", os.O_RDONLY) as memory,
        ):
            for area in sorted(areas, key=lambda area: (rank(area), area.size)):
                if area.size > _MAX_AREA or self._left <= floor:
                    continue
                self._left -= area.size // 512  # its page table
                present = frames.in_memory(pagemap, area.start, area.size)[0] != frames.ABSENT
                for offset, size in frames.runs(present):
                    end = area.start + offset + size
                    for address in range(area.start + offset, end, _CHUNK):
                        if self._left <= floor:
                            return
                        data = os.pread(memory, min(_CHUNK + _OVERLAP, end - address), address)
                        self._left -= len(data)
                        yield address, np.frombuffer(data, np.uint64)


def write(host_pid: int, address: int, data: bytes) -> None:
    with linux.opened(f"/proc/{host_pid}/mem", os.O_WRONLY) as memory:
        os.pwrite(memory, data, address)
