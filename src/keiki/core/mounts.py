"""Where a sandbox has its volumes, and what a copy of it may take along."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from keiki.engine.interface import Checkpoint
from keiki.engine.volumes import Mount
from keiki.errors import ConflictError, InvalidError
from keiki.toolchain import RUNTIME_MOUNT

MAX_MOUNTS = 32
_MAX_PATH_BYTES, _MAX_NAME_BYTES = 1024, 255
_RESERVED = ("/proc", "/sys", "/dev", RUNTIME_MOUNT)


@dataclass(frozen=True, kw_only=True)
class VolumeMount(Mount):
    name: str
    exclusive: bool = False
    """As in crucible: no other sandbox has the volume meanwhile, not even a fork."""
    volume_id: str = ""
    """Empty in a request."""


def checked_mounts(mounts: Sequence[VolumeMount]) -> list[VolumeMount]:
    if len(mounts) > MAX_MOUNTS:
        raise InvalidError(f"A sandbox takes up to {MAX_MOUNTS} volumes, not {len(mounts)}")
    checked = [replace(mount, path=_checked_path(mount.path)) for mount in mounts]
    for one, other in permutations(checked, 2):
        if one.name == other.name:
            raise InvalidError(f"Volume {one.name!r:.150} is mounted twice")
        if _within(one.path, other.path):
            raise InvalidError(f"The mount at {one.path!r} lies within the one at {other.path!r}")
    return checked


def inherited(mounts: Sequence[VolumeMount]) -> tuple[VolumeMount, ...]:
    return tuple(mount for mount in mounts if not mount.exclusive)


def require_copyable(checkpoint: Checkpoint, mounts: Sequence[VolumeMount], action: str) -> None:
    """`mounts` are those that its copies will have."""
    kept = {mount.volume_id for mount in mounts}
    for hold in checkpoint.holds:
        refusal = f"The sandbox cannot be {action} while {hold.path!r} is {hold.use}"
        if hold.volume_id not in kept:
            raise ConflictError(
                f"{refusal}: it is on a volume, which copies do not get",
                hint="Close files on the volume, and work from a folder outside it.",
            )
        if not hold.shareable:
            raise ConflictError(
                f"{refusal}: it is on a volume, where the copies would spoil it for each other",
                hint="Close it first. Files that are open to read or to append can be shared.",
            )


def _checked_path(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/"):
        raise InvalidError(f"The mount path {path!r:.150} must be absolute, without '..'")
    clean = posixpath.normpath("/" + path.lstrip("/"))
    data = clean.encode()
    if len(data) > _MAX_PATH_BYTES or max(map(len, data.split(b"/"))) > _MAX_NAME_BYTES:
        raise InvalidError(
            f"A mount path takes up to {_MAX_PATH_BYTES} bytes, and {_MAX_NAME_BYTES} for a name"
        )
    if not clean.isprintable():
        raise InvalidError(f"The mount path {clean!r} holds a control character")
    if clean == "/" or any(_within(clean, reserved) for reserved in _RESERVED):
        raise InvalidError(f"A volume cannot be mounted at {clean!r}")
    return clean


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
