"""What a guest has yet to read that a dump does not carry. Each is a host pid and a descriptor.

Queued inotify events are dropped, so the copy gets the overflow event that tells a program to look
for itself. A position in a folder means nothing in another layer, so it is found again by name.
"""

import os
import tempfile
import termios
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.guest_processes import borrowed

_IN_ACCESS, _IN_MODIFY = 0x1, 0x2
_EVENT_SIZE = 16


def has_events(host_pid: int, number: int) -> bool:
    with borrowed(host_pid, number) as inotify:
        return _queued(inotify) > 0


def overflow(host_pid: int, number: int, scratch: Path) -> None:
    """Only a full queue makes that event, so fill it, and read all that came before."""
    with borrowed(host_pid, number) as inotify, tempfile.TemporaryFile(dir=scratch) as file:
        if _queued(inotify):
            return  # another process has the same queue, and it is done
        fd = file.fileno()
        watch = linux.add_watch(inotify, f"/proc/self/fd/{fd}", _IN_ACCESS | _IN_MODIFY)
        before, size = -1, 0
        while size > before:
            for _ in range(1024):  # they alternate, since equal events would merge
                os.pwrite(fd, b".", 0)
                os.pread(fd, 1, 0)
            before, size = size, _queued(inotify)
        linux.remove_watch(inotify, watch)
        while size > _EVENT_SIZE:
            size -= len(os.read(inotify, size - _EVENT_SIZE))


def names_left(host_pid: int, number: int, most: int) -> set[bytes] | None:
    """None if the folder has not been read from."""
    if linux.read_text(f"/proc/{host_pid}/fdinfo/{number}").startswith("pos:\t0\n"):
        return None
    with borrowed(host_pid, number) as folder:
        position = os.lseek(folder, 0, os.SEEK_CUR)
        try:
            return {name for name, _ in islice(linux.folder_entries(folder), most)}
        finally:
            os.lseek(folder, position, os.SEEK_SET)


def seek_to_first(listings: Iterable[tuple[int, int, set[bytes]]]) -> None:
    """If the layers have put the entries in another order, some come twice, and none is lost."""
    known: dict[int, tuple[dict[bytes, tuple[int, int]], int]] = {}
    for host_pid, number, names in listings:
        with borrowed(host_pid, number) as folder:
            if (inode := os.fstat(folder).st_ino) not in known:
                known[inode] = _positions(folder)
            places, end = known[inode]
            first = min((places[name] for name in names if name in places), default=(0, end))
            os.lseek(folder, first[1], os.SEEK_SET)


def _positions(folder: int) -> tuple[dict[bytes, tuple[int, int]], int]:
    """Each name's rank and position, and the position of the end."""
    places, position = {}, os.lseek(folder, 0, os.SEEK_SET)
    for rank, (name, following) in enumerate(linux.folder_entries(folder)):
        places[name], position = (rank, position), following
    return places, position


def _queued(inotify: int) -> int:
    return linux.ask(inotify, termios.FIONREAD)
