"""Finds what changed in a frozen machine's upper folder since it was last captured.

The changes, as a layer on top of the last capture, must look exactly like the upper does.
"""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.file_tree import FOLDER, Entry
from keiki.errors import EngineError

MAX_NESTING = 512

OPAQUE = "trusted.overlay.opaque"
REDIRECT = "trusted.overlay.redirect"
# File times can be as coarse as a scheduler tick, so a newer time may hide a later write.
_SETTLED_AFTER_NS = 50_000_000


@dataclass
class Scan:
    root: Entry
    unsettled: set[int] = field(default_factory=set)
    """Inodes that could change from here on without a new ctime."""

    def find(self, path: str) -> Entry | None:
        entry: Entry | None = self.root
        for name in filter(None, path.split("/")):
            entry = (entry.children or {}).get(name) if entry else None
        return entry


def scan(upper: Path, being_written: Collection[str] = ()) -> Scan:
    with linux.opened(upper, FOLDER) as fd:
        result = Scan(Entry(os.fstat(fd)))
        _read_folder(fd, result.root, result, time.time_ns() - _SETTLED_AFTER_NS, 0)
    # A store through a shared mapping moves no time while its page stays dirty.
    for entry in map(result.find, being_written):
        if entry and entry.status:
            result.unsettled.add(entry.status.st_ino)
    return result


def entries(root: Entry) -> Iterator[Entry]:
    waiting = [root]
    while waiting:
        yield (entry := waiting.pop())
        waiting += (entry.children or {}).values()


def changes(now: Scan, before: Scan) -> Entry | None:
    """What a layer above `before` must hold. Raises RenamedFolderError if none can do."""
    changed: set[int] = set()
    _collect_changed(now.root, before.root, before.unsettled, changed)
    return _select(now.root, before.root, changed)


class RenamedFolderError(Exception):
    """Its redirect names a path of the machine's own lower layers, which earlier captures hide."""


def _read_folder(fd: int, folder: Entry, result: Scan, settled_before: int, depth: int) -> None:
    if depth > MAX_NESTING:
        raise EngineError(f"The sandbox has folders nested more than {MAX_NESTING} deep")
    folder.marks = {n: os.getxattr(fd, n) for n in os.listxattr(fd) if n in (OPAQUE, REDIRECT)}
    folder.children = {}
    with os.scandir(fd) as listing:
        found = list(listing)
    for item in found:
        status = item.stat(follow_symlinks=False)
        entry = folder.children[item.name] = Entry(status)
        if status.st_ctime_ns > settled_before:
            result.unsettled.add(status.st_ino)
        if item.is_dir(follow_symlinks=False):
            with linux.opened(item.name, FOLDER, fd) as inner:
                _read_folder(inner, entry, result, settled_before, depth + 1)


def _carried_on(now: Entry, before: Entry | None) -> dict[str, Entry] | None:
    """The earlier children of a folder, if it still lies over the same lower folders."""
    return before.children if before and before.marks == now.marks else None


def _collect_changed(
    now: Entry, before: Entry | None, unsettled: set[int], changed: set[int]
) -> None:
    """By inode, so that all names of a hard-linked file are copied together."""
    status, was = now.status, before and before.status
    assert status
    same = was and (was.st_ino, was.st_ctime_ns) == (status.st_ino, status.st_ctime_ns)
    if not same or status.st_ino in unsettled:
        changed.add(status.st_ino)
    if now.children is not None:
        earlier = _carried_on(now, before) or {}
        for name, child in now.children.items():
            _collect_changed(child, earlier.get(name), unsettled, changed)


def _select(now: Entry, before: Entry | None, changed: set[int]) -> Entry | None:
    assert now.status
    if now.children is None:
        return now if now.status.st_ino in changed else None
    earlier = _carried_on(now, before)
    if earlier is None and REDIRECT in now.marks:
        raise RenamedFolderError
    children = {name: Entry(None) for name in earlier or () if name not in now.children}
    for name, child in now.children.items():
        if selected := _select(child, earlier.get(name) if earlier else None, changed):
            children[name] = selected
    if earlier is None:
        return Entry(now.status, children, {OPAQUE: b"y"} if before else now.marks)
    return Entry(now.status, children) if children or now.status.st_ino in changed else None
