"""A file that stands in for a guest's /proc/meminfo, so that `free` shows the sandbox's size."""

import os
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.cgroups import MemoryUse

_ALWAYS_ZERO = ("Buffers", "SwapCached", "SwapTotal", "SwapFree", "Dirty", "Slab", "SReclaimable")


def create(path: Path, total: int) -> None:
    with linux.opened(path, os.O_WRONLY | os.O_CREAT) as fd:
        os.fchmod(fd, 0o444)
        os.write(fd, _text(total, 0, MemoryUse(0, 0, 0)))


def update(path: Path, total: int, held: int, use: MemoryUse) -> None:
    with linux.opened(path, os.O_WRONLY) as fd:
        os.write(fd, _text(total, held, use))


def _text(total: int, held: int, use: MemoryUse) -> bytes:
    """Always of one length: CRIU reopens a file only if it has the size that it had."""
    fields = {
        "MemTotal": total,
        "MemFree": total - held - use.cache,
        "MemAvailable": total - held,
        "Cached": use.cache + use.shared,
        "Active": held,
        "Inactive": use.cache,
        "AnonPages": held - use.shared,
        "Shmem": use.shared,
        "CommitLimit": total,
        "Committed_AS": held,
    } | dict.fromkeys(_ALWAYS_ZERO, 0)
    lines = (f"{name + ':':14}{max(size, 0) >> 10:10} kB\n" for name, size in fields.items())
    return "".join(lines).encode()
