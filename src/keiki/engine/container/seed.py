"""Keeps the inode numbers of the files that a guest has open for writing.

SQLite, for one, refuses to write once its file's number changes. A checkpoint's seed holds those
files, and each restore starts its upper folder from a reflink of it, where the overlay's index
lets a file show another inode's number. CRIU's reopening would have copied them up anyway.
"""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from keiki.engine.container import linux, overlay_index, upper_changes
from keiki.engine.container.file_tree import FOLDER, READ, Entry, copy_tree, open_folder
from keiki.engine.container.upper_changes import Scan

_ORIGIN = "trusted.keiki.origin"


class Seed:
    def __init__(self, folder: Path, borrowed: Collection[bytes] = ()) -> None:
        self.borrowed = borrowed
        """Origins that are files of the source's upper folder, and need a `pin` when it goes."""
        self._folder = folder
        self._root = upper_changes.scan(folder).root
        self._origins = {
            path: os.getxattr(fd, _ORIGIN)
            for path, fd in _open_files(folder, self._root)
            if _ORIGIN in os.listxattr(fd)  # the others are segments
        }

    @property
    def origins(self) -> Collection[bytes]:
        return self._origins.values()

    @classmethod
    def empty(cls, root: Path, to: Path) -> "Seed":
        """It still gives the guest's root folder the owner and mode of `root`."""
        to.mkdir(0o700)
        copy_tree(root, to, Entry(root.stat(), {}))
        return cls(to)

    @classmethod
    def collect(cls, upper: Path, scan: Scan, being_written: Collection[str], to: Path) -> "Seed":
        found = (entry.status for entry in map(scan.find, being_written) if entry)
        inodes = {status.st_ino for status in found if status and stat.S_ISREG(status.st_mode)}
        root = (inodes and _only(scan.root, inodes)) or Entry(scan.root.status, {})
        entries = dict(_files(root, ()))
        borrowed = []
        for path, fd in _open_files(upper, root):
            if not (origin := overlay_index.origin_of(fd)):
                borrowed.append(origin := overlay_index.as_origin(fd))
            entries[path].marks = {_ORIGIN: origin}
        to.mkdir(0o700)
        copy_tree(upper, to, root)
        return cls(to, borrowed)

    def plant(self, upper: Path, work: Path) -> None:
        copy_tree(self._folder, upper, self._root)
        if not self._origins:
            return
        (work / "index").mkdir(0)
        with linux.opened(work / "index", FOLDER) as index:
            for path, fd in _open_files(upper, self._root):
                if path not in self._origins:
                    continue
                # A file that its source has deleted since gets a number of its own.
                if (origin := overlay_index.open_origin(index, self._origins[path])) is not None:
                    os.close(origin)
                    overlay_index.enrol(fd, self._origins[path], index)


def pin(origins: Collection[bytes], pins: Path) -> None:
    """Link inodes that no guest sees any more into `pins`, emptied, to keep their numbers."""
    with linux.opened(pins, FOLDER) as folder:
        for origin in origins:
            if (fd := overlay_index.open_origin(folder, origin, os.O_WRONLY)) is not None:
                with suppress(OSError):  # deleted, and only held open by a copy
                    os.ftruncate(fd, 0)
                    linux.link_descriptor(fd, folder, origin.hex())
                os.close(fd)


def _only(folder: Entry, inodes: set[int]) -> Entry | None:
    children = {}
    for name, entry in (folder.children or {}).items():
        if entry.children is not None:
            if inner := _only(entry, inodes):
                children[name] = inner
        elif entry.status and entry.status.st_ino in inodes:
            children[name] = Entry(entry.status)
    return Entry(folder.status, children) if children else None


def _files(folder: Entry, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Entry]]:
    for name, entry in (folder.children or {}).items():
        if entry.children is None:
            yield (*path, name), entry
        else:
            yield from _files(entry, (*path, name))


def _open_files(top: Path, root: Entry) -> Iterator[tuple[tuple[str, ...], int]]:
    """Each file once, under the first of its names."""
    seen = set()
    with linux.opened(top, FOLDER) as top_fd:
        for path, entry in _files(root, ()):
            if entry.status and entry.status.st_ino not in seen:
                seen.add(entry.status.st_ino)
                folder = open_folder(top_fd, path[:-1])
                try:
                    with linux.opened(path[-1], READ, folder) as fd:
                        yield path, fd
                finally:
                    os.close(folder)
