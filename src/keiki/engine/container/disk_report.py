"""What each checkpoint and machine alone keeps on the disk."""

import os
import stat
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from keiki.engine.container import frames, linux
from keiki.engine.container.checkpoint import ContainerCheckpoint
from keiki.engine.container.file_tree import READ
from keiki.engine.container.host import Host
from keiki.engine.container.machine import ContainerMachine
from keiki.engine.container.threads import in_thread
from keiki.engine.interface import DiskUse

_SHARED_EXTENT = 0x2000
_NEVER_SHARED_BYTES = 64 << 10


async def measure(
    host: Host,
    checkpoints: Collection[ContainerCheckpoint],
    machines: Collection[ContainerMachine],
    only: Collection[object] | None,
) -> DiskUse:
    users = Counter(layer for checkpoint in checkpoints for layer in checkpoint.manifest.layers)
    folders: dict[object, list[Path]] = {m: [m.berth.upper.files] for m in machines}
    for checkpoint in checkpoints:
        own = (layer for layer in checkpoint.manifest.layers if users[layer] == 1)
        folders[checkpoint] = [checkpoint.folder, *map(host.layers.folder, own)]
    if only is not None:
        folders = {owner: tops for owner, tops in folders.items() if owner in only}

    def count() -> DiskUse:
        sizes = {owner: sum(map(_unshared_bytes, tops)) for owner, tops in folders.items()}
        return DiskUse(host.pool.used_bytes(), host.pool.free_bytes(), sizes)

    return await in_thread(count)


def _unshared_bytes(top: Path) -> int:
    """A guest may be changing the tree, so no link is followed and nothing is waited for."""
    sizes = {}
    with suppress(OSError, RecursionError):
        for _, _, names, folder in os.fwalk(top):
            for name in names:
                with suppress(OSError):
                    status = os.lstat(name, dir_fd=folder)
                    sizes[status.st_ino] = status.st_blocks * 512
                    if stat.S_ISREG(status.st_mode) and status.st_size > _NEVER_SHARED_BYTES:
                        with linux.opened(name, READ | os.O_NONBLOCK, folder) as fd:
                            found = frames.extents(fd, 0, status.st_size)
                            shared = sum(n for _, _, n, flags in found if flags & _SHARED_EXTENT)
                        sizes[status.st_ino] -= shared
    return sum(sizes.values())
