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
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from keiki.engine.container import guest_processes, heaps, linux
from keiki.engine.container.guest_processes import GuestProcess

_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_ENDINGS = ".db", ".db3", ".sqlite", ".sqlite3"
_PAIR = struct.Struct("2Q")
_MAX_SEARCHED, _MAX_SEARCHED_IN_ALL = 1 << 30, 8 << 30
_MAX_PLACES = 4096


def new_search() -> heaps.Search:
    return heaps.Search(_MAX_SEARCHED, _MAX_SEARCHED_IN_ALL)


def find(
    process: GuestProcess, files: Mapping[int, os.stat_result], search: heaps.Search
) -> list[tuple[int, int]]:
    """Descriptors among `files`, each with an address at which the frozen process has its pair."""
    is_tail = files and linux.read_text(f"/proc/{process.host_pid}/comm") == "tail\n"
    wanted = {
        status.st_ino: number
        for number, status in files.items()
        if (number > 2 if is_tail else _is_database(process, number))
    }
    if not wanted:
        return []
    device, missing = next(iter(files.values())).st_dev, set(wanted)
    places: list[tuple[int, int]] = []
    for address, words in search.words(process, only_heaps=False):
        after_device = np.flatnonzero(words[:-1] == device) + 1
        for index in after_device[np.isin(words[after_device], list(wanted))][:_MAX_PLACES]:
            number = wanted[inode := int(words[index])]
            places.append((number, address + 8 * (int(index) - 1)))
            # The answer of a `stat` starts with the pair too, and must not end the search.
            following = words[index + 1 : index + 3].view(np.uint32)[::2].tolist()
            if following != [files[number].st_nlink, files[number].st_mode]:
                missing.discard(inode)
        if not missing or len(places) >= _MAX_PLACES:
            break
    return places


def renew(host_pid: int, number: int, address: int) -> None:
    status = os.stat(f"/proc/{host_pid}/fd/{number}")
    heaps.write(host_pid, address, _PAIR.pack(status.st_dev, status.st_ino))


def _is_database(process: GuestProcess, number: int) -> bool:
    with guest_processes.borrowed(process.host_pid, number) as fd, suppress(OSError):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDWR:
            return "/libsqlite3" in process.maps and _has_header(fd)
        if os.fstat(fd).st_size:
            return _has_header(fd)
        # It has none until its first commit.
        return os.readlink(f"/proc/self/fd/{fd}").lower().endswith(_SQLITE_ENDINGS)
    return False


def _has_header(fd: int) -> bool:
    return os.pread(fd, len(_SQLITE_HEADER), 0) == _SQLITE_HEADER
