"""Copies a guest's anonymous memory straight into a zygote, past CRIU's images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from keiki.engine.container import criu_images, family_pages, frames, guest_processes, linux
from keiki.engine.container.berth import Berth
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region
from keiki.engine.container.threads import in_thread
from keiki.engine.container.zygote import MAX_SKIPS, Zygote
from keiki.engine.container.zygote_plan import Base, Content, make_plan
from keiki.errors import EngineError

Area = tuple[int, int, int]
"""A host pid, a start and an end."""

_MIN_SKIPPED = 256 << 10
_MIN_REGION_PAGES = 4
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


class MissedAreasError(Exception):
    """CRIU left out areas that turned out not to suit a zygote, so the dump is incomplete."""


class LiveMemory:
    """For one capture, over all its tries. It owns each zygote that it makes, until `detach`."""

    def __init__(self, berth: Berth, base: Loaded) -> None:
        self.loaded = base
        self._base = base
        self._berth = berth
        self._tracker = berth.write_tracker
        self._unsuitable: set[Area] = set()
        self._skipped: list[Area] = []

    async def copy_ahead(self) -> None:
        """Copy most of a large guest while it runs, so that its pause covers only the rest."""
        if self._berth.cgroup.memory().private >= _MIN_COPIED_AHEAD:
            # A process that ends meanwhile leaves the work to the pause.
            with suppress(OSError, EngineError):
                if planned := await in_thread(self._plan_ahead):
                    await self._derive(*planned)

    def areas_to_skip(self, processes: Sequence[GuestProcess]) -> list[Area]:
        """The mappings that CRIU need not dump, since they will be regions."""
        large = (
            (process.host_pid, start, end)
            for process in processes
            for start, end in process.anonymous_areas()
            if end - start >= _MIN_SKIPPED
        )
        chosen, room = [], _MAX_ADDRESS_SPACE
        for area in sorted(set(large) - self._unsuitable, key=lambda a: a[2] - a[1]):
            if (room := room - (area[2] - area[1])) < 0:
                break
            chosen.append(area)
        self._skipped = chosen[-MAX_SKIPS:]
        return self._skipped

    async def copy(self, images: Path, processes: Sequence[GuestProcess]) -> None:
        """Call while the guest is still frozen after its dump."""

        def plan() -> tuple[bytes, Loaded]:
            found = self._read(self._chosen(images, processes), processes)
            return self._plan(*found, processes, running=False)

        await self._derive(*await in_thread(plan))

    def detach(self) -> Loaded:
        self._base = self.loaded
        return self.loaded

    def close(self) -> None:
        if self.loaded is not self._base:
            self.loaded.zygote.close()

    async def _derive(self, steps: bytes, planned: Loaded) -> None:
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
            processes = guest_processes.survey(filter(self._tracker.tracks, large))
            pids = {process.host_pid: process.pid for process in processes}
            areas = self.areas_to_skip(processes)
            regions = sorted(Region(pids[pid], start, end - start, 0) for pid, start, end in areas)
            found = self._read(regions, processes)
        finally:
            cgroup.thaw()
        return self._plan(*found, processes, running=True)

    def _unwritten_pages(self, process: GuestProcess) -> int:
        with _pagemap(process.host_pid) as pagemap:
            masks = (
                self._tracker.unwritten(process.host_pid, pagemap, start, end - start)
                for _, start, end in self.areas_to_skip([process])
            )
            return sum(int(np.count_nonzero(mask)) for mask in masks if mask is not None)

    def _chosen(self, images: Path, processes: Sequence[GuestProcess]) -> Iterator[Region]:
        host_pids = {process.pid: process.host_pid for process in processes}
        missing = set(self._skipped)
        count_room = _MAX_REGIONS - len(missing)
        size_room = _MAX_ADDRESS_SPACE - sum(end - start for _, start, end in missing)
        for region in criu_images.candidates(images):
            if (
                area := (host_pids[region.pid], region.start, region.start + region.size)
            ) in missing:
                missing.remove(area)
                yield region
            elif count_room and _MIN_REGION_PAGES * PAGE <= region.size <= size_room:
                count_room, size_room = count_room - 1, size_room - region.size
                yield region
        if missing:
            self._unsuitable |= missing
            raise MissedAreasError

    def _read(
        self, chosen: Iterable[Region], processes: Sequence[GuestProcess]
    ) -> tuple[list[Region], list[Content]]:
        """Where the pages of a frozen guest are. Leaves out the regions that have too few."""
        by_pid = {process.pid: process for process in processes}
        tracked = self._tracker.since is self.loaded.zygote
        regions, contents = [], []
        for pid, group in groupby(chosen, lambda region: region.pid):
            host_pid, trackable = by_pid[pid].host_pid, "/[aio]" not in by_pid[pid].maps
            with _pagemap(host_pid) as pagemap:
                for region in group:
                    place = pagemap, region.start, region.size
                    found, exclusive = frames.in_memory(*place)
                    large, unwritten = region.size >= _MIN_SKIPPED, None
                    if np.count_nonzero(found) < (1 if large else _MIN_REGION_PAGES):
                        continue
                    if large and trackable:
                        unwritten = self._tracker.unwritten(host_pid, *place) if tracked else None
                        self._tracker.protect(host_pid, *place)
                    regions.append(region)
                    contents.append(Content(found, region.start, host_pid, exclusive, unwritten))
        return regions, contents

    def _plan(
        self,
        regions: list[Region],
        contents: list[Content],
        processes: Sequence[GuestProcess],
        *,
        running: bool,
    ) -> tuple[bytes, Loaded]:
        base, limit = self.loaded.zygote, self._berth.resources.memory_mib << 20
        pids = {process.host_pid: process.pid for process in processes}
        parents = {process.pid: pids.get(process.host_parent, 0) for process in processes}
        family_pages.share_with_parents(regions, contents, parents, limit)
        held = sum(int(np.count_nonzero(content.frames)) for content in contents) * PAGE
        if held > limit:
            raise EngineError(
                f"A copy needs {held >> 20} MiB, over the memory limit of {limit >> 20} MiB",
                hint="Pages stay shared between a process and its parent, but not between others.",
            )
        with _pagemap(base.pid) as base_map:
            inherited = Base(
                self.loaded.regions,
                base.arena,
                lambda at, size: frames.in_memory(base_map, base.arena + at, size)[0],
            )
            steps, new = make_plan(regions, contents, base.child_arena, inherited, running=running)
        return steps, Loaded(base, tuple(regions), held, new)


def _pagemap(pid: int) -> AbstractContextManager[int]:
    return linux.opened(f"/proc/{pid}/pagemap", os.O_RDONLY)
