"""Which of a guest's mappings become regions, and where their pages are."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from keiki.engine.container import family_pages, frames
from keiki.engine.container.berth import Berth
from keiki.engine.container.frames import Mask
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region
from keiki.engine.container.zygote_plan import Content
from keiki.errors import EngineError

_LARGE = 256 << 10
_MIN_REGION_PAGES = 4
# A program's data is shared once this part of it is written. In copies it is anonymous memory,
# since the kernel cannot share the written pages of a file's mapping in any other way.
_MIN_WRITTEN_DATA = 0.25
# A zygote has two mappings a region, under the kernel's default limit of 65,530.
_MAX_REGIONS = 16_000
# Planning takes 8 bytes for each page of address space, used or not.
_MAX_ADDRESS_SPACE = 64 << 30


@dataclass(frozen=True)
class Found:
    """Where a guest's pages are, for as long as it stays frozen."""

    regions: list[Region]
    contents: list[Content]
    size: int


@dataclass(frozen=True)
class HostRegion:
    host_pid: int
    region: Region

    @property
    def place(self) -> tuple[int, int, int]:
        return self.host_pid, self.region.start, self.region.size


def choose(berth: Berth, processes: Sequence[GuestProcess]) -> list[Region]:
    """The mappings that may become regions. All others are left to CRIU."""
    suitable = (
        region
        for process in processes
        for region in (*process.anonymous_areas(), *process.program_data())
        if region.size >= _MIN_REGION_PAGES * PAGE
        and (region.pid, region.start, region.size) not in berth.unsuitable_areas
    )
    chosen, room = [], _MAX_ADDRESS_SPACE
    for region in sorted(suitable, key=_size):
        if (room := room - region.size) < 0:
            break
        chosen.append(region)
    return sorted(chosen[-_MAX_REGIONS:])


def can_be_tracked(process: GuestProcess) -> bool:
    """The kernel finishes asynchronous I/O behind the back of write protection."""
    return "/[aio]" not in process.maps


def large(chosen: Iterable[Region], processes: Sequence[GuestProcess]) -> list[HostRegion]:
    """Those of these processes that are worth hiding from CRIU, or tracking."""
    host_pids = {process.pid: process.host_pid for process in processes}
    data = {region for process in processes for region in process.program_data()}
    return [
        HostRegion(host_pids[region.pid], region)
        for region in chosen
        if region.pid in host_pids and _is_large(region, data)
    ]


def trackable(chosen: Iterable[Region], processes: Sequence[GuestProcess]) -> list[HostRegion]:
    return large(chosen, list(filter(can_be_tracked, processes)))


def find(
    berth: Berth,
    chosen: Iterable[Region],
    processes: Sequence[GuestProcess],
    unwritten: Mapping[Region, Mask],
    *,
    running: bool = False,
) -> Found:
    """Where a guest's pages are. Leaves out the regions that have too few."""
    by_pid = {process.pid: process for process in processes}
    ended = (FileNotFoundError, ProcessLookupError) if running else ()
    regions, contents = [], []
    for pid, group in groupby(chosen, lambda region: region.pid):
        host_pid, data = by_pid[pid].host_pid, set(by_pid[pid].program_data())
        with suppress(*ended), frames.pagemap_of(host_pid) as pagemap:
            for region in group:
                found, exclusive = frames.in_memory(pagemap, region.start, region.size)
                least = 1 if _is_large(region, data) else _MIN_REGION_PAGES
                if (count := np.count_nonzero(found)) < least:
                    continue
                if region in data:
                    if count < len(found) * _MIN_WRITTEN_DATA:
                        continue
                    found[found == frames.ABSENT] = frames.UNKNOWN  # the file's, not zeros
                regions.append(region)
                contents.append(
                    Content(found, region.start, host_pid, exclusive, unwritten.get(region))
                )
    return _arrange(berth, regions, contents, processes)


def _arrange(
    berth: Berth, regions: list[Region], contents: list[Content], processes: Sequence[GuestProcess]
) -> Found:
    limit = berth.resources.memory_mib << 20
    pids = {process.host_pid: process.pid for process in processes}
    parents = {process.pid: pids.get(process.host_parent, 0) for process in processes}
    family_pages.share_with_parents(regions, contents, parents, limit)
    held = sum(int(np.count_nonzero(content.frames)) for content in contents) * PAGE
    if held > limit:
        raise EngineError(
            f"A copy needs {held >> 20} MiB, over the memory limit of {limit >> 20} MiB",
            hint="Pages stay shared between a process and its parent, but not between others.",
        )
    return Found(regions, contents, held)


def _is_large(region: Region, data: Container[Region]) -> bool:
    return region.size >= _LARGE and region not in data


def _size(region: Region) -> int:
    return region.size
