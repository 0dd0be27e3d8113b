"""What a dump holds on volumes, which go on changing after it.

A volume on which it holds nothing is taken out of its images. Only the others tie a checkpoint to
its volumes.
"""

import os
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from keiki.engine.container import linux
from keiki.engine.container.criu_messages import read_image, write_image
from keiki.engine.container.volume_files import resolved
from keiki.engine.container.volume_images import ROOT_PREFIX, VolumeImages
from keiki.engine.volumes import Hold
from keiki.errors import ConflictError

_FILE_PRIVATE, _FILE_SHARED = 1 << 6, 1 << 7
_LOCKED, _DELETED, _MAPPED = "locked", "open and deleted", "mapped into memory"
_WRITTEN, _SHARED = "open for writing", "mapped for writing"
_AFRESH = "Resume without memory to boot afresh from the sandbox's files."


@dataclass(frozen=True)
class FileHold(Hold):
    inside: str | None = None
    """Its path in the volume, percent-encoded, if a restore will look for it there."""
    stamp: tuple[int, int, int] | None = None
    """Its inode, size and time of change, if it must still have them then."""


def collect(images: Path, volumes: VolumeImages, sync: bool) -> tuple[FileHold, ...]:
    """Call on a worker thread. With `sync`, the volumes are flushed to the disk."""
    table = next(images.glob("mountpoints-*.img"))
    magic, entries = read_image(table, "Mount")
    mounts = [entry for entry in entries if entry.ext_key.startswith(ROOT_PREFIX)]
    if not mounts:
        return ()
    files_magic, files = read_image(images / "files.img", "File")
    uses = _special_uses(images)
    holds: dict[FileHold, None] = {}
    for mount in mounts:
        with volumes.mounted(mount.ext_key.removeprefix(ROOT_PREFIX)) as folder:
            with linux.opened(folder, os.O_RDONLY) as root:
                found = list(_holds_on(mount, root, files, uses))
            if sync:
                linux.sync_file_system(folder)
        holds.update(dict.fromkeys(found))
        if not found:
            entries.remove(mount)
    write_image(table, magic, entries)
    write_image(images / "files.img", files_magic, files)
    return tuple(holds)


def require_no_locks(holds: Sequence[FileHold], volume_ids: Collection[str]) -> None:
    for hold in holds:
        if hold.use == _LOCKED and hold.volume_id in volume_ids:
            raise ConflictError(f"{hold.path!r} is locked, and another sandbox could take the lock")


def require_intact(holds: Sequence[FileHold], folder: Path) -> None:
    """Refuse to wake processes whose idea of the volume at `folder` has become wrong."""
    locks = linux.read_text("/proc/locks") if any(h.use == _LOCKED for h in holds) else ""
    with linux.opened(folder, os.O_RDONLY) as root:
        for hold in holds:
            if hold.inside is None:
                continue
            status = _status(root, unquote(hold.inside, errors="surrogateescape"))
            if status is None:
                fault = "is gone"
            elif hold.stamp not in (None, _stamp(status)):
                fault = "has changed"
            elif hold.use == _LOCKED and _lock_name(status) in locks:
                fault = "is locked by another sandbox"
            else:
                continue
            raise ConflictError(
                f"{hold.path!r} was {hold.use} when the sandbox was captured, and {fault} now",
                hint=_AFRESH,
            )


def _holds_on(
    mount: Any, root: int, files: Sequence[Any], uses: dict[int, str]
) -> Iterator[FileHold]:
    volume_id = mount.ext_key.removeprefix(ROOT_PREFIX)
    for file in files:
        if file.HasField("reg") and file.reg.mnt_id == mount.mnt_id:
            inside = os.fsdecode(file.reg.name.removeprefix(mount.mountpoint)) or "/"
            yield _file_hold(volume_id, file.reg, inside, _status(root, inside), uses.get(file.id))
            for check in "size", "mode", "build_id":  # CRIU's own would refuse any change
                file.reg.ClearField(check)
        elif file.HasField("unix") and file.unix.mnt_id == mount.mnt_id:
            yield FileHold(volume_id, _text(file.unix.name), "a bound socket", shareable=False)
        elif any(watch.s_dev == mount.root_dev for watch in file.inotify.watches):
            yield FileHold(volume_id, _text(mount.mountpoint), "watched", shareable=True)


def _file_hold(
    volume_id: str, file: Any, inside: str, status: os.stat_result | None, use: str | None
) -> FileHold:
    path = _text(file.name)
    if use == _DELETED or status is None:
        return FileHold(volume_id, path, _DELETED, shareable=False)
    quoted = quote(os.fsencode(inside))
    if stat.S_ISFIFO(status.st_mode):
        return FileHold(volume_id, path, "an open FIFO", False, quoted)
    if use is None and file.flags & os.O_ACCMODE and not file.flags & os.O_APPEND:
        use = _WRITTEN
    if use is None:
        return FileHold(volume_id, path, "in use", True, quoted)
    stamp = _stamp(status) if stat.S_ISREG(status.st_mode) else None
    return FileHold(volume_id, path, use, use == _MAPPED, quoted, stamp)


def _special_uses(images: Path) -> dict[int, str]:
    """By CRIU's file ID. Each kind overrides the milder ones before it."""
    uses = {}
    for image in images.glob("mm-*.img"):
        for vma in read_image(image, "Mm")[1][0].vmas:
            if vma.status & _FILE_SHARED and vma.fdflags & os.O_ACCMODE:
                uses[vma.shmid] = _SHARED
            elif vma.status & (_FILE_SHARED | _FILE_PRIVATE):
                uses.setdefault(vma.shmid, _MAPPED)
    locked: dict[int, set[int]] = {}
    for lock in _entries(images / "filelocks.img", "FileLock"):
        locked.setdefault(lock.pid, set()).add(lock.fd)
    for pid, fds in locked.items():
        table = _entries(images / f"ids-{pid}.img", "TaskIds")[0].files_id
        descriptors = _entries(images / f"fdinfo-{table}.img", "Descriptor")
        uses.update({each.id: _LOCKED for each in descriptors if each.fd in fds})
    uses.update({each.orig_id: _DELETED for each in _entries(images / "remap-fpath.img", "Remap")})
    return uses


def _entries(image: Path, kind: str) -> list[Any]:
    return read_image(image, kind)[1] if image.exists() else []


def _status(root: int, inside: str) -> os.stat_result | None:
    try:
        with resolved(root, inside, os.O_PATH | os.O_NOFOLLOW) as fd:
            return os.fstat(fd)
    except OSError:
        return None


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _lock_name(status: os.stat_result) -> str:
    return f" {os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino} "


def _text(name: bytes) -> str:
    return name.rstrip(b"\0").decode(errors="replace")
