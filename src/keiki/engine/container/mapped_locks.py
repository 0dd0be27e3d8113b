"""Keeps a process's POSIX locks on the files that it also maps, as SQLite and LMDB do.

CRIU takes the locks, and later opens, maps and closes each mapped file. Closing any descriptor of
a file drops all of the process's locks on it, without a word. So the images are edited to make the
mapping from a descriptor that the process keeps. A private one is made earlier: see staging.py.
"""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from keiki.engine.container.criu_messages import read_image, write_image

_POSIX_LOCK = 1
_FILE_SHARED = 1 << 7


def holders(images: Path) -> set[int]:
    return {lock.pid for lock in _posix_locks(images)}


def keep(images: Path) -> None:
    if not (locks := _posix_locks(images)):
        return
    locked: defaultdict[int, set[int]] = defaultdict(set)
    for lock in locks:
        locked[lock.pid].add(lock.fd)
    files = {file.id: file.reg for file in read_image(images / "files.img", "File")[1]}
    for pid, fds in locked.items():
        table = read_image(images / f"ids-{pid}.img", "TaskIds")[1][0].files_id
        descriptors = read_image(images / f"fdinfo-{table}.img", "Descriptor")[1]
        usable = {
            (files[held.id].name, mode): held.fd
            for held in descriptors
            if held.fd in fds and files[held.id].name
            for mode in (os.O_RDONLY, os.O_RDWR)
            if files[held.id].flags & os.O_ACCMODE in (mode, os.O_RDWR)
        }
        magic, (mm,) = read_image(images / f"mm-{pid}.img", "Mm")
        for vma in mm.vmas:
            if vma.status & _FILE_SHARED:
                wanted = files[vma.shmid].name, vma.fdflags & os.O_ACCMODE
                if wanted in usable:
                    vma.status &= ~_FILE_SHARED
                    vma.fd = usable[wanted]
        write_image(images / f"mm-{pid}.img", magic, [mm])


def _posix_locks(images: Path) -> list[Any]:
    listed = images / "filelocks.img"
    locks = read_image(listed, "FileLock")[1] if listed.exists() else []
    return [lock for lock in locks if lock.flag & _POSIX_LOCK]
