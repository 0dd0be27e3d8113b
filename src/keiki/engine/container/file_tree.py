"""Copies a guest-made tree by reflink, with all its metadata.

The tree must hold still. Every step is relative to an open folder and follows no link, so nothing
that a guest puts in the tree can lead outside it.
"""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from keiki.engine.container import linux

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_NOATIME
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NOATIME

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# A reflink first flushes the file to disk, which costs more than copying this much.
_COPY_UP_TO = 64 << 10


@dataclass(slots=True)
class Entry:
    status: os.stat_result | None
    """None for a name to hide with a whiteout, or for a folder that is filled later."""
    children: dict[str, "Entry"] | None = None
    marks: dict[str, bytes] = field(default_factory=dict)
    """The overlay attributes that the copy gets. The original's are never copied."""


def copy_tree(source: Path, target: Path, root: Entry) -> None:
    """Copy the entries under `root` into the existing folder `target`."""
    with linux.opened(source, FOLDER) as from_fd, linux.opened(target, FOLDER) as to_fd:
        Copier(to_fd).fill(from_fd, to_fd, root, ())


def open_folder(top: int, names: tuple[str, ...]) -> int:
    """A descriptor for a folder at any depth, where a joined path could be too long."""
    fd = os.dup(top)
    for name in names:
        try:
            inner = os.open(name, FOLDER, dir_fd=fd)
        finally:
            os.close(fd)
        fd = inner
    return fd


class Copier:
    def __init__(self, top: int) -> None:
        self._top = top
        self._first_names: dict[int, tuple[str, ...]] = {}

    def fill(self, source: int, target: int, folder: Entry, path: tuple[str, ...]) -> None:
        for name, entry in (folder.children or {}).items():
            if entry.children is None:
                self.copy_leaf(source, target, entry, (*path, name))
                continue
            os.mkdir(name, 0o700, dir_fd=target)
            if entry.status is None:
                continue
            with linux.opened(name, FOLDER, source) as a, linux.opened(name, FOLDER, target) as b:
                self.fill(a, b, entry, (*path, name))
        # Last, or the children would inherit its default ACL and change its time.
        copy_metadata(source, target, folder)

    def copy_leaf(self, source: int, target: int, entry: Entry, path: tuple[str, ...]) -> None:
        name, status = path[-1], entry.status
        if status is None or stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            os.mknod(name, stat.S_IFCHR, 0, dir_fd=target)  # a layer holds no other device
        elif status.st_nlink > 1 and self._first_names.setdefault(status.st_ino, path) != path:
            *folders, first = self._first_names[status.st_ino]
            fd = open_folder(self._top, tuple(folders))
            try:
                os.link(first, name, src_dir_fd=fd, dst_dir_fd=target, follow_symlinks=False)
            finally:
                os.close(fd)
        elif stat.S_ISREG(status.st_mode):
            # Not `linux.opened`, which would take as long as all the other Python here.
            original = os.open(name, READ, dir_fd=source)
            try:
                copy = os.open(name, _CREATE, status.st_mode & 0o777, dir_fd=target)
                try:
                    _copy_data(original, copy, status.st_size)
                    copy_metadata(original, copy, entry)
                finally:
                    os.close(copy)
            finally:
                os.close(original)
        else:
            _copy_special(source, target, name, status)


def _copy_data(source: int, target: int, size: int) -> None:
    if size > _COPY_UP_TO:
        linux.reflink(source, target)
    elif size:
        data = os.read(source, size)
        while data:
            data = data[os.write(target, data) :]


def copy_metadata(source: int, target: int, entry: Entry) -> None:
    assert entry.status
    wanted, made = entry.status, os.fstat(target)  # Each change costs a transaction.
    if (made.st_uid, made.st_gid) != (wanted.st_uid, wanted.st_gid):
        os.fchown(target, wanted.st_uid, wanted.st_gid)  # first: it clears setuid
    if made.st_mode != wanted.st_mode:
        os.fchmod(target, stat.S_IMODE(wanted.st_mode))
    for name in os.listxattr(source):
        if not name.startswith("trusted."):
            os.setxattr(target, name, os.getxattr(source, name))
    for name, value in entry.marks.items():
        os.setxattr(target, name, value)
    os.utime(target, ns=(wanted.st_atime_ns, wanted.st_mtime_ns))


def _copy_special(source: int, target: int, name: str, status: os.stat_result) -> None:
    is_link = stat.S_ISLNK(status.st_mode)
    if is_link:
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
    else:
        os.mknod(name, stat.S_IFMT(status.st_mode), dir_fd=target)
    os.chown(name, status.st_uid, status.st_gid, dir_fd=target, follow_symlinks=False)
    if not is_link:
        os.chmod(name, stat.S_IMODE(status.st_mode), dir_fd=target)
    times = status.st_atime_ns, status.st_mtime_ns
    os.utime(name, ns=times, dir_fd=target, follow_symlinks=False)
