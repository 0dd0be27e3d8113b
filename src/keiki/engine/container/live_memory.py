"""Takes a guest's anonymous memory past CRIU's images: into a zygote, or straight to the disk."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from keiki.engine.container import criu_images, family_pages, frames, guest_processes, linux
from keiki.engine.container.berth import Berth
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.headroom import Headroom
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region
from keiki.engine.container.threads import in_thread
from keiki.engine.container.zygote import MAX_SKIPS, Zygote
from keiki.engine.container.zygote_plan import Base, Content, make_plan
from keiki.errors import EngineError

Area = tuple[int, int, int]
"""A host pid, a start and an end."""

_LARGE = 256 << 10
_MIN_REGION_PAGES = 4
# A program's data is shared once this part of it is written. In copies it is anonymous memory,
# since the kernel cannot share the written pages of a file's mapping in any other way.
_MIN_WRITTEN_DATA = 0.25
# A zygote has two mappings a region, under the kernel's default limit of 65,530.
_MAX_REGIONS = 16_000
# Planning takes 8 bytes for each page of address space, used or not.
_MAX_ADDRESS_SPACE = 64 << 30
# Less than this is copied in about the time that it takes to set tracking up.
_MIN_COPIED_AHEAD = 128 << 20
_MIN_TRACKED_PROCESS = 32 << 20


@dataclass(frozen=True)
class Loaded:
    """A zygote, and what it holds."""

    zygote: Zygote
    regions: tuple[Region, ...] = ()
    shared_bytes: int = 0
    new_bytes: int = 0
    """At most how much of that is not shared with the checkpoint it was derived from."""


@dataclass(frozen=True)
class Found:
    """Where a guest's pages are, for as long as it stays frozen."""

    regions: list[Region]
    contents: list[Content]
    size: int


class MissedAreasError(Exception):
    """Some of the regions turned out not to suit a zygote, so the dump is incomplete."""


class LiveMemory:
    """For one capture, over all its tries. It owns each zygote that it makes, until `detach`.

    A guest that will not run again needs no copy, so it is taken `in_place`, with no more memory.
    """

    def __init__(self, berth: Berth, base: Loaded, headroom: Headroom, *, in_place: bool) -> None:
        self._headroom = headroom
        self._in_place = in_place
        self.found = Found([], [], 0)
        self.loaded = base
        self._base = base
        self._berth = berth
        self._tracker = berth.write_tracker
        self._skipped: list[Region] = []
        self._copying: asyncio.Task[None] | None = None
        self._finding: Callable[[], Found] | None = None

    async def copy_ahead(self) -> None:
        """Copy most of a large guest while it runs, so that its pause covers only the rest."""
        if not self._in_place and self._berth.cgroup.memory().private >= _MIN_COPIED_AHEAD:
            # A process that ends meanwhile leaves the work to the pause.
            with suppress(OSError, EngineError):
                if planned := await in_thread(self._plan_ahead):
                    await self._derive(*planned)

    def start_copy(self, processes: Sequence[GuestProcess]) -> list[Area]:
        """Copy the frozen guest while CRIU dumps it. Returns the areas that CRIU can leave out."""
        chosen = self._choose(processes)
        data = {region for process in processes for region in process.program_data()}

        def find() -> Found:
            return self._arrange(*self._read(chosen, processes), processes)

        def plan() -> tuple[bytes, Loaded]:
            self.found = find()
            return self._plan(self.found, running=False)

        async def copy() -> None:
            await self._derive(*await in_thread(plan))

        if self._in_place:  # Not yet, since the dump's own code in the guest still changes pages.
            self._finding = find
        else:
            self._copying = asyncio.create_task(copy())
        host_pids = {process.pid: process.host_pid for process in processes}
        large = (region for region in chosen if region.size >= _LARGE and region not in data)
        self._skipped = sorted(large, key=_size)[-MAX_SKIPS:]
        return [(host_pids[r.pid], r.start, r.start + r.size) for r in self._skipped]

    async def finish_copy(self, images: Path) -> None:
        """Call while the guest is still frozen after its dump."""
        if self._finding:
            self.found = await in_thread(self._finding)
        else:
            copying, self._copying = self._copying, None
            assert copying
            await copying
        # Flags such as MAP_LOCKED and MAP_GROWSDOWN show only in the images.
        taken = {(r.pid, r.start, r.size) for r in (*self.found.regions, *self._skipped)}
        if unsuitable := taken - await in_thread(criu_images.plain_mappings, images):
            self._berth.unsuitable_areas |= unsuitable
            raise MissedAreasError

    async def settle(self) -> None:
        """Wait for a copy whose dump has failed."""
        copying, self._copying = self._copying, None
        if copying:
            await asyncio.gather(copying, return_exceptions=True)
            # CRIU lets the guest go when it fails, so a page may have been written after it was
            # looked at and before it was protected.
            self._tracker.since = None

    def detach(self) -> Loaded:
        self._base = self.loaded
        return self.loaded

    def close(self) -> None:
        if self.loaded is not self._base:
            self.loaded.zygote.close()

    async def _derive(self, steps: bytes, planned: Loaded) -> None:
        with self._headroom.taking(planned.new_bytes):
            zygote = await self.loaded.zygote.derive(steps)
        new_bytes = min(self.loaded.new_bytes + planned.new_bytes, planned.shared_bytes)
        self.close()
        self.loaded = Loaded(zygote, planned.regions, planned.shared_bytes, new_bytes)
        self._tracker.since = zygote

    def _plan_ahead(self) -> tuple[bytes, Loaded] | None:
        cgroup = self._berth.cgroup
        large = [
            p for p in cgroup.pids() if guest_processes.anonymous_bytes(p) >= _MIN_TRACKED_PROCESS
        ]
        # The kernel finishes asynchronous I/O behind the back of write protection.
        processes = [p for p in guest_processes.survey(large) if "/[aio]" not in p.maps]
        if self._tracker.since is self.loaded.zygote:
            unwritten = sum(self._unwritten_pages(process) for process in processes) * PAGE
            if cgroup.memory().private - unwritten < _MIN_COPIED_AHEAD:
                return None
        self._tracker.enlist(cgroup.members_file(), [process.host_pid for process in processes])
        if not self._tracker.active:
            return None
        try:
            cgroup.freeze()
            processes = guest_processes.survey(cgroup.pids())
            found = self._read(self._choose(processes), processes)
        finally:
            cgroup.thaw()
        return self._plan(self._arrange(*found, processes), running=True)

    def _unwritten_pages(self, process: GuestProcess) -> int:
        with _pagemap(process.host_pid) as pagemap:
            masks = (
                self._tracker.unwritten(process.host_pid, pagemap, region.start, region.size)
                for region in self._choose([process])
                if region.size >= _LARGE
            )
            return sum(int(np.count_nonzero(mask)) for mask in masks if mask is not None)

    def _choose(self, processes: Sequence[GuestProcess]) -> list[Region]:
        """The mappings that may become regions. All others are left to CRIU."""
        suitable = (
            region
            for process in processes
            for region in (*process.anonymous_areas(), *process.program_data())
            if region.size >= _MIN_REGION_PAGES * PAGE
            and (region.pid, region.start, region.size) not in self._berth.unsuitable_areas
        )
        chosen, room = [], _MAX_ADDRESS_SPACE
        for region in sorted(suitable, key=_size):
            if (room := room - region.size) < 0:
                break
            chosen.append(region)
        return sorted(chosen[-_MAX_REGIONS:])

    def _read(
        self, chosen: Iterable[Region], processes: Sequence[GuestProcess]
    ) -> tuple[list[Region], list[Content]]:
        """Where the pages of a frozen guest are. Leaves out the regions that have too few."""
        by_pid = {process.pid: process for process in processes}
        tracked = self._tracker.since is self.loaded.zygote
        regions, contents = [], []
        for pid, group in groupby(chosen, lambda region: region.pid):
            host_pid, trackable = by_pid[pid].host_pid, "/[aio]" not in by_pid[pid].maps
            data = set(by_pid[pid].program_data())
            with _pagemap(host_pid) as pagemap:
                for region in group:
                    place = pagemap, region.start, region.size
                    found, exclusive = frames.in_memory(*place)
                    large, unwritten = region.size >= _LARGE and region not in data, None
                    if (count := np.count_nonzero(found)) < (1 if large else _MIN_REGION_PAGES):
                        continue
                    if region in data:
                        if count < len(found) * _MIN_WRITTEN_DATA:
                            continue
                        found[found == frames.ABSENT] = frames.UNKNOWN  # the file's, not zeros
                    if large and trackable:
                        unwritten = self._tracker.unwritten(host_pid, *place) if tracked else None
                        if not self._in_place:
                            self._tracker.protect(host_pid, *place)
                    regions.append(region)
                    contents.append(Content(found, region.start, host_pid, exclusive, unwritten))
        return regions, contents

    def _arrange(
        self, regions: list[Region], contents: list[Content], processes: Sequence[GuestProcess]
    ) -> Found:
        limit = self._berth.resources.memory_mib << 20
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

    def _plan(self, found: Found, *, running: bool) -> tuple[bytes, Loaded]:
        base, regions, contents = self.loaded.zygote, found.regions, found.contents
        with _pagemap(base.pid) as base_map:
            inherited = Base(
                self.loaded.regions,
                base.arena,
                lambda at, size: frames.in_memory(base_map, base.arena + at, size)[0],
            )
            steps, new = make_plan(regions, contents, base.child_arena, inherited, running=running)
        return steps, Loaded(base, tuple(regions), found.size, new)


def _pagemap(pid: int) -> AbstractContextManager[int]:
    return linux.opened(f"/proc/{pid}/pagemap", os.O_RDONLY)


def _size(region: Region) -> int:
    return region.size
