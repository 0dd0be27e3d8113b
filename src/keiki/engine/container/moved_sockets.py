"""Gives a listening unix socket the path that leads to it now, if that has changed since `bind`.

Servers bind under a temporary name and then rename or link, so that no client comes too early.
CRIU would bind the copy's socket to the old name, and fail if its folder has gone.
"""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from keiki.engine.container import guest_processes, linux
from keiki.engine.container.criu_messages import read_image, write_image
from keiki.engine.container.guest_processes import GuestProcess

_OPEN_ITS_FILE = 0x89E0
_DATAGRAMS, _CONNECTED = 2, 1
_LONGEST_NAME = 107
_MAX_ENTRIES_SEARCHED = 100_000


def follow(images: Path, root: str, processes: Iterable[GuestProcess]) -> None:
    """The guest, whose files are at `root`, must still be frozen."""
    magic, files = read_image(images / "files.img", "File")
    bound = {
        f"socket:[{file.unix.ino}]": file.unix
        for file in files
        if file.unix.name.startswith(b"/")
        and (file.unix.state != _CONNECTED or file.unix.type == _DATAGRAMS)
    }
    if not bound:
        return
    changed = False
    with linux.opened(root, os.O_PATH) as top:
        finder = _Finder(top)
        for process in processes:
            for number, link in guest_processes.descriptors(process.host_pid):
                if (entry := bound.pop(link, None)) is None:
                    continue
                if path := finder.new_path(process.host_pid, number, entry.name.rstrip(b"\0")):
                    if len(path) > _LONGEST_NAME:
                        entry.name_dir, path = os.path.split(path)
                    entry.name, entry.deleted, changed = path + b"\0", False, True
    if changed:
        write_image(images / "files.img", magic, files)


class _Finder:
    def __init__(self, top: int) -> None:
        self._top = top
        self._left = _MAX_ENTRIES_SEARCHED

    def new_path(self, host_pid: int, number: int, name: bytes) -> bytes | None:
        """None if `name` is still right, or if no other is known."""
        with guest_processes.borrowed(host_pid, number) as socket:
            fd = fcntl.ioctl(socket, _OPEN_ITS_FILE)
        try:
            status = os.fstat(fd)
            if not status.st_nlink or self._leads_to(name, status):
                return None
            path = os.readlink(b"/proc/self/fd/%d" % fd)
        finally:
            os.close(fd)
        paths = [path] if self._leads_to(path, status) else self._links(path, status)
        return next((p for p in paths if len(os.path.basename(p)) <= _LONGEST_NAME), None)

    def _links(self, old: bytes, status: os.stat_result) -> list[bytes]:
        """The file's other names in the folder of one that was deleted."""
        folder = os.path.dirname(old)
        with suppress(OSError):
            fd = linux.open_in_root(self._top, os.fsdecode(folder), os.O_RDONLY | os.O_DIRECTORY)
            try:
                names = [name for name, _ in islice(linux.folder_entries(fd), self._left)]
            finally:
                os.close(fd)
            self._left -= len(names)
            paths = (os.path.join(folder, name) for name in names)
            return [path for path in paths if self._leads_to(path, status, os.O_NOFOLLOW)]
        return []

    def _leads_to(self, path: bytes, status: os.stat_result, flags: int = 0) -> bool:
        try:
            fd = linux.open_in_root(self._top, os.fsdecode(path), os.O_PATH | flags)
        except OSError:
            return False
        try:
            return os.path.samestat(os.fstat(fd), status)
        finally:
            os.close(fd)
