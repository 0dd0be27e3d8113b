"""Overlayfs's index, which ties a file in the upper folder to the inode that it stands for."""

import os
import stat
import struct
from contextlib import suppress
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.file_tree import FOLDER
from keiki.engine.container.upper_changes import MAX_NESTING

_ORIGIN = "trusted.overlay.origin"
_NLINK = "trusted.overlay.nlink"
_ALL_NAMES_IN_UPPER = b"U-1"  # the guest's count of names is the upper's, less the index's own
_ORIGIN_HEAD = struct.Struct("5B16x")  # version, magic, length, flags, handle type, null UUID


def origin_of(fd: int) -> bytes:
    """The inode whose number the guest sees for a file of the upper folder. Empty if its own."""
    return os.getxattr(fd, _ORIGIN) if _ORIGIN in os.listxattr(fd) else b""


def as_origin(fd: int) -> bytes:
    kind, handle = linux.file_handle(fd)
    return _ORIGIN_HEAD.pack(0, 0xFB, _ORIGIN_HEAD.size + len(handle), 0, kind) + handle


def open_origin(pool: int, origin: bytes, flags: int = os.O_PATH) -> int | None:
    """None if that inode is gone."""
    kind = _ORIGIN_HEAD.unpack_from(origin)[4]
    try:
        return linux.open_handle(pool, kind, origin[_ORIGIN_HEAD.size :], flags)
    except OSError:
        return None


def enrol(fd: int, origin: bytes, index: int) -> None:
    """Before mounting, make a file of the upper folder show the inode number of `origin`."""
    os.setxattr(fd, _ORIGIN, origin)
    os.setxattr(fd, _NLINK, _ALL_NAMES_IN_UPPER)
    linux.link_descriptor(fd, index, origin.hex())


def pull_up_hard_links(index: Path, merged_root: str, done: set[str]) -> None:
    """Give the upper folder every name of the lower layers' hard links that have changed.

    Until then the other names reach the new content through the index alone, and in a layer they
    would silently keep the old. `done` spares later captures the search.
    """
    wanted: set[int] = set()
    with linux.opened(index, FOLDER) as index_fd:
        for name in os.listdir(index_fd):
            if name in done or not _has_lower_names(f"{index}/{name}"):
                continue
            done.add(name)
            if (fd := open_origin(index_fd, bytes.fromhex(name))) is not None:
                wanted.add(os.fstat(fd).st_ino)
                os.close(fd)
    if wanted:
        with linux.opened(merged_root, os.O_RDONLY | os.O_DIRECTORY) as root:
            _touch_all(root, os.fstat(root).st_dev, wanted, 0)


def _has_lower_names(path: str) -> bool:
    with suppress(OSError):  # folders and whiteouts keep no count
        return os.getxattr(path, _NLINK, follow_symlinks=False) != _ALL_NAMES_IN_UPPER
    return False


def _touch_all(folder: int, device: int, inodes: set[int], depth: int) -> None:
    with os.scandir(folder) as listing:
        items = [i for i in listing if i.inode() in inodes or i.is_dir(follow_symlinks=False)]
    for item in items:
        status = item.stat(follow_symlinks=False)
        if status.st_dev != device:
            continue
        if not stat.S_ISDIR(status.st_mode):
            times = status.st_atime_ns, status.st_mtime_ns
            os.utime(item.name, ns=times, dir_fd=folder, follow_symlinks=False)
        elif depth < MAX_NESTING:
            with linux.opened(item.name, FOLDER, folder) as inner:
                _touch_all(inner, device, inodes, depth + 1)
