"""Gives the deleted files that a guest still has open a place where a restore can make them.

CRIU makes each under its old name for a moment. That fails if its folder has gone too, and for a
deleted folder it takes, and then removes, a new one of the same name.
"""

import os
import stat
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.criu_messages import read_image, write_image

_OF_ENDED_PROCESS = 2
_LONGEST_NAME = 200  # CRIU adds a suffix


def rehome(images: Path, root: str) -> None:
    """The guest, whose files are at `root`, must still be frozen."""
    if not (listed := images / "remap-fpath.img").exists():
        return
    remaps = read_image(listed, "Remap")[1]
    numbers = {r.orig_id: r.remap_id for r in remaps if r.remap_type != _OF_ENDED_PROCESS}
    magic, files = read_image(images / "files.img", "File")
    with linux.opened(root, os.O_PATH) as top:
        for file in files:
            if file.id in numbers:
                is_folder = stat.S_ISDIR(file.reg.mode)
                file.reg.name = _place(top, file.reg.name, numbers[file.id], is_folder)
    write_image(images / "files.img", magic, files)


def _place(top: int, path: bytes, number: int, is_folder: bool) -> bytes:
    """Its own path if that will do, or else a new name in the nearest folder that is left."""
    *folders, name = path.split(b"/")[1:]
    left, fd = [], os.dup(top)
    try:
        for folder in folders:
            inner = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(fd)
            fd = inner
            left.append(folder)
        taken = is_folder and os.access(name, os.F_OK, dir_fd=fd, follow_symlinks=False)
        if not taken and len(name) <= _LONGEST_NAME:
            return path
    except (FileNotFoundError, NotADirectoryError):
        pass
    finally:
        os.close(fd)
    return b"/".join([b"", *left, b"deleted.%d" % number])
