"""Tells SQLite and `tail` the numbers that their open files have in a copy.

The kernel gives each overlay mount its own device number, and nothing can choose it. These two
remember a file by device and inode, and go wrong when those change. SQLite takes a new connection's
file for another one, so that connections of one process ignore each other's locks and commits are
lost. `tail -F` prints its file again. Both keep the pair in one place that is never hashed, so it
can be rewritten. That is unsafe for programs in general, whose memory is left alone.
"""

import fcntl
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from keiki.engine.container import frames, guest_processes, linux
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.regions import Region

_SQLITE_HEADER = b"SQLite format 3\0"
_PAIR = struct.Struct("2Q")
_CHUNK = 1 << 20
_MAX_SEARCHED = 1 << 30
_MAX_PLACES = 4096
_MAX_AREA = 64 << 30
_MALLOC_ARENA = 64 << 20


def find(process: GuestProcess, files: Mapping[int, os.stat_result]) -> list[tuple[int, int]]:
    """Descriptors among `files`, each with an address at which the frozen process has its pair."""
    pid = process.host_pid
    is_tail = files and linux.read_text(f"/proc/{pid}/comm") == "tail\n"
    wanted = {
        status.st_ino: number
        for number, status in files.items()
        if (number > 2 if is_tail else _is_database(pid, number))
    }
    if not wanted:
        return []
    device, missing = next(iter(files.values())).st_dev, set(wanted)
    places: list[tuple[int, int]] = []
    for address, data in _likeliest_memory(process):
        words = np.frombuffer(data, np.uint64)
        after_device = np.flatnonzero(words[:-1] == device) + 1
        for index in after_device[np.isin(words[after_device], list(wanted))][:_MAX_PLACES]:
            missing.discard(inode := int(words[index]))
            places.append((wanted[inode], address + 8 * (int(index) - 1)))
        if not missing or len(places) >= _MAX_PLACES:
            break
    return places


def renew(host_pid: int, number: int, address: int) -> None:
    status = os.stat(f"/proc/{host_pid}/fd/{number}")
    with linux.opened(f"/proc/{host_pid}/mem", os.O_WRONLY) as memory:
        os.pwrite(memory, _PAIR.pack(status.st_dev, status.st_ino), address)


def _is_database(host_pid: int, number: int) -> bool:
    with guest_processes.borrowed(host_pid, number) as fd, suppress(OSError):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
            return os.pread(fd, len(_SQLITE_HEADER), 0) == _SQLITE_HEADER
    return False


def _likeliest_memory(process: GuestProcess) -> Iterator[tuple[int, bytes]]:
    """Addresses and their bytes, starting where the C library puts small allocations."""
    heaps = {line.partition("-")[0] for line in process.maps.splitlines() if "[heap]" in line}

    def rank(area: Region) -> tuple[bool, bool, int]:
        return f"{area.start:08x}" not in heaps, area.start % _MALLOC_ARENA != 0, area.size

    room = _MAX_SEARCHED
    with (
        linux.opened(f"/proc/{process.host_pid}/pagemap", os.O_RDONLY) as pagemap,
        linux.opened(f"/proc/{process.host_pid}/mem", os.O_RDONLY) as memory,
    ):
        for area in sorted(process.anonymous_areas(), key=rank):
            if area.size > _MAX_AREA or (room := room - area.size // 512) < 0:  # its page table
                return
            present = frames.in_memory(pagemap, area.start, area.size)[0] != frames.ABSENT
            for offset, size in frames.runs(present):
                end = area.start + offset + size
                for address in range(area.start + offset, end, _CHUNK):
                    # One word more, for a pair that lies across two chunks.
                    yield (
                        address,
                        (data := os.pread(memory, min(_CHUNK + 8, end - address), address)),
                    )
                    if (room := room - len(data)) < 0:
                        return
