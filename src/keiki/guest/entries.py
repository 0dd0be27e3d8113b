"""What the daemon is told about a file, and the metadata that is kept beside it."""

from __future__ import annotations

import os
import stat

from keiki.guest import accounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from keiki.guest.accounts import Account

METADATA_PREFIX = "user.e2b."
STAGING_PREFIX = ".keiki-upload-"
"""Starts the name of an upload in progress, which listings and watchers leave out."""
_MAX_TIME_NS = 2**63 - 1


def describe(path: str) -> dict[str, object]:
    own = target = os.lstat(path)
    link = None
    if stat.S_ISLNK(own.st_mode):
        link = os.path.realpath(path)
        try:  # noqa: SIM105
            target = os.stat(path)
        except OSError:
            pass
    mode = target.st_mode
    return {
        "name": os.path.basename(path) or "/",
        "path": path,
        "kind": "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other",
        "size": own.st_size,
        "mode": 0 if stat.S_ISLNK(mode) else mode & 0o777,
        "permissions": stat.filemode(own.st_mode),
        "owner": accounts.users.name_of(own.st_uid),
        "group": accounts.groups.name_of(own.st_gid),
        "modified_ns": max(-_MAX_TIME_NS, min(own.st_mtime_ns, _MAX_TIME_NS)),
        "symlink_target": link,
        "metadata": _metadata(path),
    }


def _metadata(path: str) -> dict[str, str]:
    try:
        names = [name for name in os.listxattr(path) if name.startswith(METADATA_PREFIX)]
        return {
            name.removeprefix(METADATA_PREFIX): os.getxattr(path, name).decode(errors="replace")
            for name in names
        }
    except OSError:
        return {}


def children(folder: str) -> list[str]:
    """The paths in a folder, by name."""
    prefix = os.path.join(folder, "")
    names = sorted(os.listdir(folder))
    return [prefix + name for name in names if not name.startswith(STAGING_PREFIX)]


def walk(paths: list[str], depth: int) -> Iterator[dict[str, object]]:
    """Describes each path and what is under it, following no link. Skips what vanishes."""
    levels = [iter(paths)]
    while levels:
        path = next(levels[-1], None)
        if path is None:
            levels.pop()
            continue
        try:
            entry = describe(path)
            yield entry
            if len(levels) < depth and entry["kind"] == "directory" and not entry["symlink_target"]:
                levels.append(iter(children(path)))
        except (FileNotFoundError, NotADirectoryError, PermissionError, ProcessLookupError):
            continue


def missing_folders(folder: str) -> list[str]:
    """The folder and its parents, as far as they do not exist. Outermost first."""
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    return missing[::-1]


def make_folders(folder: str, owner: Account) -> None:
    for path in missing_folders(folder):
        try:
            os.mkdir(path, 0o755)
        except FileExistsError:
            continue
        os.chown(path, owner.uid, owner.gid, follow_symlinks=False)
