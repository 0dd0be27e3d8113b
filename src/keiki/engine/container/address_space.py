"""Keeps a guest's reserved addresses from exhausting the host's memory during a dump.

Before Linux 6.7, CRIU reads the page table of a whole mapping at once, 8 bytes for each page, used
or not. It runs outside the guest's limits, and a guest can reserve 100 TiB for nothing.
"""

import errno
import fcntl
import functools
import os
import re
from collections.abc import Iterable

from keiki.engine.container import linux, memory_use
from keiki.engine.container.cgroups import Cgroup
from keiki.errors import EngineError

_PAGEMAP_SCAN = 0xC0606610
_ADDRESSES_PER_BYTE = linux.PAGE // 8
# Enough for the reservation of V8's sandbox, which Chromium makes.
_MOST_BYTES = 4 << 30
_SPAN = re.compile(r"^(\w+)-(\w+) ", re.MULTILINE)
_AVAILABLE = re.compile(r"^MemAvailable: +(\d+)", re.MULTILINE)


def require_dumpable(cgroup: Cgroup) -> None:
    if _kernel_scans_pages():
        return
    available = int(_AVAILABLE.findall(linux.read_text("/proc/meminfo"))[0]) << 10
    most = min(_MOST_BYTES, available // 2) * _ADDRESSES_PER_BYTE
    if (largest := max(_mapping_sizes(cgroup), default=0)) > most:
        raise EngineError(
            f"A process has reserved {largest >> 30} GiB of addresses in one mapping,"
            f" and this host can snapshot {most >> 30} GiB",
            hint="Linux 6.7 and later have no such limit.",
        )


def _mapping_sizes(cgroup: Cgroup) -> Iterable[int]:
    for holder in memory_use.holders(cgroup.pids()):
        for start, end in _SPAN.findall(linux.read_text(f"{holder.task}/maps")):
            yield int(end, 16) - int(start, 16)


@functools.cache
def _kernel_scans_pages() -> bool:
    with linux.opened("/proc/self/pagemap", os.O_RDONLY) as pagemap:
        try:
            fcntl.ioctl(pagemap, _PAGEMAP_SCAN, bytes(96))
        except OSError as error:
            return error.errno != errno.ENOTTY
    return True
