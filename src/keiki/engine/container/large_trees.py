"""Copies a large tree on several cores.

Most of the time goes to the kernel's making of inodes. A thread would wait for the interpreter's
lock after each system call, behind whatever else the daemon does, so the helpers are processes.
"""

import marshal
import os
import stat
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from keiki.engine.container import linux
from keiki.engine.container.file_tree import FOLDER, Copier, Entry, copy_tree, open_folder
from keiki.errors import EngineError

ENTRIES_PER_HELPER = 1500
"""Fewer are copied in about the time that a helper takes to start."""
_BRANCH_ENTRIES = 500
_DEEPEST_BRANCH = 32
"""Each branch's path is kept and walked, which a guest could otherwise make very dear."""
_MAX_HELPERS = 8


class _Branch(NamedTuple):
    """A folder that one helper copies whole."""

    entries: int
    path: tuple[str, ...]
    folder: Entry


def copy(source: Path, target: Path, root: Entry) -> None:
    """As `copy_tree`."""
    trunk, branches = _cut(root, ())
    worthwhile = sum(branch.entries for branch in branches) // ENTRIES_PER_HELPER
    count = min(worthwhile, len(branches), len(os.sched_getaffinity(0)), _MAX_HELPERS)
    if count < 2:
        copy_tree(source, target, root)
        return
    with ExitStack() as waited_for:
        helpers = [waited_for.enter_context(_start_helper(source, target)) for _ in range(count)]
        copy_tree(source, target, trunk)
        for helper, share in zip(helpers, _share_out(branches, count), strict=True):
            assert helper.stdin
            with suppress(BrokenPipeError), helper.stdin as orders:
                orders.write(marshal.dumps([(each.path, _pack(each.folder)) for each in share]))
    for helper in helpers:
        if helper.returncode > 0:
            raise OSError(helper.returncode, os.strerror(helper.returncode))
        if helper.returncode:
            raise EngineError(f"The copying of files was ended by signal {-helper.returncode}")


def _cut(folder: Entry, path: tuple[str, ...]) -> tuple[Entry, list[_Branch]]:
    """What stays with the caller, and the rest. Hard links stay, since they may join branches."""
    kept, branches, entries = dict(folder.children or {}), [], 1
    whole = 0 < len(path) <= _DEEPEST_BRANCH
    for name, entry in kept.items():
        if entry.children is not None:
            kept[name], inner = _cut(entry, (*path, name))
            branches += inner
            entries += sum(branch.entries for branch in inner)
            whole = whole and kept[name].status is None
        else:
            entries += 1
            if (status := entry.status) and status.st_nlink > 1:
                whole = whole and stat.S_ISCHR(status.st_mode)  # Whiteouts are made anew.
    if whole and (entries <= _BRANCH_ENTRIES or not branches):
        return Entry(None, {}), [_Branch(entries, path, folder)]
    return Entry(folder.status, kept, folder.marks), branches


def _share_out(branches: list[_Branch], count: int) -> list[list[_Branch]]:
    shares: list[list[_Branch]] = [[] for _ in range(count)]
    loads = [0] * count
    for branch in sorted(branches, key=lambda branch: -branch.entries):
        least = loads.index(min(loads))
        shares[least].append(branch)
        loads[least] += branch.entries
    return shares


def _start_helper(source: Path, target: Path) -> subprocess.Popen[bytes]:
    # In a session of its own, since a daemon that is stopped with Ctrl-C still captures.
    argv = sys.executable, "-P", "-m", __name__, str(source), str(target)
    return subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True)


def _pack(entry: Entry) -> Any:
    """Plain values, which cross a pipe in a fraction of the time that a pickle takes."""
    if not (status := entry.status):
        return None
    children = entry.children and dict(
        zip(entry.children, map(_pack, entry.children.values()), strict=True)
    )
    return status[:7], status.st_atime_ns, status.st_mtime_ns, children, entry.marks


def _unpack(packed: Any) -> Entry:
    if packed is None:
        return Entry(None)
    fields, atime, mtime, children, marks = packed
    status = os.stat_result((*fields, 0, 0, 0), {"st_atime_ns": atime, "st_mtime_ns": mtime})
    return Entry(
        status,
        children and dict(zip(children, map(_unpack, children.values()), strict=True)),
        marks,
    )


def _help(source: str, target: str) -> None:
    orders = sys.stdin.buffer.read()  # Empty if the caller has failed.
    with linux.opened(source, FOLDER) as from_fd, linux.opened(target, FOLDER) as to_fd:
        for path, packed in marshal.loads(orders) if orders else ():
            a, b = open_folder(from_fd, path), open_folder(to_fd, path)
            Copier(to_fd).fill(a, b, _unpack(packed), path)
            os.close(a)
            os.close(b)


if __name__ == "__main__":
    try:
        _help(*sys.argv[1:])
    except OSError as error:
        sys.exit(error.errno or 1)
