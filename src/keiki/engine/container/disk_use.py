"""How much disk a guest's files take: all that it sees, less the root that it was imported from.

Layers are stacked in memory as overlayfs stacks them, so a file that a copy replaces or deletes
stops counting. An upper folder is read while its guest runs: every step is relative to an open
folder and follows no link.
"""

import functools
import os
import stat
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from keiki.engine.container import linux
from keiki.engine.container.file_tree import FOLDER
from keiki.engine.container.memory_use import Holder
from keiki.engine.container.quotas import BYTES_PER_FILE
from keiki.engine.container.upper_changes import MAX_NESTING

_OPAQUE = "trusted.overlay.opaque"
_REDIRECT = "trusted.overlay.redirect"
_STACKS_KEPT_UNUSED = 8
_DELETED = " (deleted)"


@dataclass(frozen=True, slots=True)
class _Linked:
    inode: int
    size: int


@dataclass(slots=True)
class _Folder:
    entries: dict[str, "int | _Linked | _Folder"] = field(default_factory=dict)
    unlinked_bytes: int = 0
    linked: set[_Linked] = field(default_factory=set)
    """The files beneath it that have several names."""


@dataclass(frozen=True)
class OpenFile:
    pid: int
    size: int
    idle_seconds: float
    """Since it last changed."""


@dataclass(frozen=True, eq=False)
class Stack:
    """What some layers show. Machines that hold one share it, and the stacks beneath it."""

    root: _Folder
    beneath: "Stack | None"


@functools.lru_cache(_STACKS_KEPT_UNUSED)
def stack_of(layers: tuple[Path, ...]) -> Stack:
    """`layers` are topmost first, and end with the imported root."""
    stack = Stack(_NOTHING, None)
    for depth in reversed(range(len(layers) - 1)):
        known = _stacks.get(layers[depth:])
        stack = _stacks[layers[depth:]] = known or Stack(_stacked(layers[depth], stack.root), stack)
    return stack


def visible_bytes(upper: Path, lower: Stack) -> int:
    top = _stacked(upper, lower.root)
    return top.unlinked_bytes + sum(file.size for file in top.linked)


def open_files(processes: Iterable[Holder], device: int) -> tuple[int, list[OpenFile]]:
    """The bytes of deleted files that are still open, and the files that are open for writing."""
    deleted, written = {}, []
    for process in processes:
        with suppress(OSError):
            for link in _links(process):
                with suppress(OSError):
                    status = os.stat(link)
                    if status.st_dev != device or not stat.S_ISREG(status.st_mode):
                        continue
                    if not status.st_nlink:
                        deleted[status.st_ino] = _size(status)
                    if os.lstat(link).st_mode & stat.S_IWUSR:
                        idle = time.time() - status.st_ctime
                        written.append(OpenFile(process.pid, _size(status), idle))
    return sum(deleted.values()), written


_NOTHING = _Folder()
_stacks: WeakValueDictionary[tuple[Path, ...], Stack] = WeakValueDictionary()


def _links(process: Holder) -> Iterator[str]:
    for fd in os.listdir(f"{process.task}/fd"):
        yield f"{process.task}/fd/{fd}"
    if _DELETED in (maps := linux.read_text(f"{process.task}/maps")):
        for line in maps.split("\n"):
            if line.endswith(_DELETED):
                start, end = (int(part, 16) for part in line.split()[0].split("-"))
                yield f"/proc/{process.pid}/map_files/{start:x}-{end:x}"


def _stacked(top: Path, below: _Folder) -> _Folder:
    with linux.opened(top, FOLDER) as fd:
        return _read(fd, below, below, 0)


def _read(fd: int, below: _Folder, root_below: _Folder, depth: int) -> _Folder:
    if depth > MAX_NESTING:
        return _Folder(unlinked_bytes=_ask_du(fd))
    entries = dict(below.entries)
    for name in os.listdir(fd):
        entries.pop(name, None)
        with suppress(FileNotFoundError, NotADirectoryError):  # the guest has just changed it
            status = os.lstat(name, dir_fd=fd)
            if stat.S_ISDIR(status.st_mode):
                with linux.opened(name, FOLDER, fd) as inner:
                    beneath = _beneath(inner, name, below, root_below)
                    entries[name] = folder = _read(inner, beneath, root_below, depth + 1)
                folder.unlinked_bytes += _size(status)
            elif not stat.S_ISCHR(status.st_mode):  # a whiteout
                size = _size(status)
                entries[name] = _Linked(status.st_ino, size) if status.st_nlink > 1 else size
    return _summed(entries)


def _summed(entries: dict[str, int | _Linked | _Folder]) -> _Folder:
    folder = _Folder(entries)
    for entry in entries.values():
        if isinstance(entry, int):
            folder.unlinked_bytes += entry
        elif isinstance(entry, _Linked):
            folder.linked.add(entry)
        else:
            folder.unlinked_bytes += entry.unlinked_bytes
            folder.linked |= entry.linked
    return folder


def _beneath(fd: int, name: str, siblings: _Folder, root: _Folder) -> _Folder:
    """The lower folder that shows through this one."""
    if not root.entries or _OPAQUE in (marks := os.listxattr(fd)):
        return _NOTHING
    path = os.fsdecode(os.getxattr(fd, _REDIRECT)) if _REDIRECT in marks else name
    folder = root if path.startswith("/") else siblings
    for part in filter(None, path.split("/")):
        entry = folder.entries.get(part)
        folder = entry if isinstance(entry, _Folder) else _NOTHING
    return folder


def _size(status: os.stat_result) -> int:
    held = status.st_blocks * 512
    # XFS lends a growing file up to twice its size again, and takes that back by itself.
    if held <= 3 * status.st_size:
        held = min(held, status.st_size)
    return max(1, -(-held // BYTES_PER_FILE)) * BYTES_PER_FILE


def _ask_du(fd: int) -> int:
    """It copes with any depth. Its status is of no use: files vanish under it."""
    argv = ["du", "--summarize", "--block-size=1", f"/proc/self/fd/{fd}/"]
    done = subprocess.run(argv, pass_fds=[fd], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return int(done.stdout.partition(b"\t")[0] or 0)
