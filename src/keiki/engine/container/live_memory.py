"""Takes a guest's anonymous memory past CRIU's images: into a zygote, or straight to the disk."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keiki.engine.container import criu_images, frames, guest_pages, guest_processes
from keiki.engine.container.berth import Berth
from keiki.engine.container.frames import Mask
from keiki.engine.container.guest_pages import Found, HostRegion
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.headroom import Headroom
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region
from keiki.engine.container.threads import in_thread
from keiki.engine.container.zygote import MAX_SKIPS, Zygote
from keiki.engine.container.zygote_plan import Base, make_plan
from keiki.engine.interface import reserve_of
from keiki.errors import EngineError

Area = tuple[int, int, int]
"""A host pid, a start and an end."""

# Less than this is copied in about the time that it takes to set tracking up.
_MIN_COPIED_AHEAD = 128 << 20
_MIN_TRACKED_PROCESS = 32 << 20
# Past this many written stretches, one pass over the whole mapping is quicker.
_MAX_PROTECTED_RUNS = 64


@dataclass(frozen=True)
class Loaded:
    """A zygote, and what it holds."""

    zygote: Zygote
    regions: tuple[Region, ...] = ()
    shared_bytes: int = 0
    new_bytes: int = 0
    """At most how much of that is not shared with the checkpoint it was derived from."""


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
        if self._in_place or (size := self._berth.cgroup.memory().private) < _MIN_COPIED_AHEAD:
            return
        total, available = self._headroom.total_and_available()
        # No shortage can hold it meanwhile, and it may grow as fast as it is copied.
        if available - reserve_of(total) >= 2 * size:
            # A process that ends meanwhile leaves the work to the pause.
            with suppress(OSError, EngineError):
                if planned := await in_thread(self._plan_ahead):
                    await self._derive(*planned)

    def start_copy(self, processes: Sequence[GuestProcess]) -> list[Area]:
        """Copy the frozen guest while CRIU dumps it. Returns the areas that CRIU can leave out."""
        chosen = guest_pages.choose(self._berth, processes)

        def find() -> Found:
            unwritten = self._unwritten(areas := guest_pages.trackable(chosen, processes))
            if not self._in_place:
                self._protect(areas, unwritten)
            return guest_pages.find(self._berth, chosen, processes, unwritten)

        def plan() -> tuple[bytes, Loaded]:
            self.found = find()
            return self._plan(self.found, running=False)

        async def copy() -> None:
            await self._derive(*await in_thread(plan))

        if self._in_place:  # Not yet, since the dump's own code in the guest still changes pages.
            self._finding = find
        else:
            self._copying = asyncio.create_task(copy())
        large = guest_pages.large(chosen, processes)
        skipped = sorted(large, key=lambda area: area.region.size)[-MAX_SKIPS:]
        self._skipped = [area.region for area in skipped]
        return [(pid, start, start + size) for pid, start, size in (a.place for a in skipped)]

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
        processes = [p for p in guest_processes.survey(large) if guest_pages.can_be_tracked(p)]
        areas = guest_pages.trackable(guest_pages.choose(self._berth, processes), processes)
        kept = sum(int(np.count_nonzero(mask)) for mask in self._unwritten(areas).values())
        if cgroup.memory().private - kept * PAGE < _MIN_COPIED_AHEAD:
            return None
        self._tracker.enlist(cgroup.members_file(), [process.host_pid for process in processes])
        if not self._tracker.active:
            return None
        with cgroup.frozen():
            processes = guest_processes.survey(cgroup.pids())
            chosen = guest_pages.choose(self._berth, processes)
            unwritten = self._unwritten(areas := guest_pages.trackable(chosen, processes))
            areas = [area for area in areas if self._tracker.register(*area.place)]
        # The guest runs. A page that it writes after this stays marked, and is read in the pause.
        for area in areas:
            written = self._tracker.protect(*area.place)
            if area.region in unwritten:
                unwritten[area.region] &= ~written
        with cgroup.frozen():
            pass  # No system call is now left to write to a page that it had pinned before.
        found = guest_pages.find(self._berth, chosen, processes, unwritten, running=True)
        return self._plan(found, running=True)

    def _unwritten(self, areas: Sequence[HostRegion]) -> dict[Region, Mask]:
        """Ask before `register`: some kernels leave a moved page protected, though untracked."""
        if self._tracker.since is not self.loaded.zygote:
            return {}
        tracked = (area for area in areas if self._tracker.tracks(area.host_pid))
        return {area.region: self._tracker.unwritten(*area.place) for area in tracked}

    def _protect(self, areas: Sequence[HostRegion], unwritten: Mapping[Region, Mask]) -> None:
        for area in areas:
            host_pid, start, size = area.place
            if self._tracker.register(*area.place):
                runs = frames.runs(~unwritten[area.region]) if area.region in unwritten else None
                if runs is None or len(runs) > _MAX_PROTECTED_RUNS:
                    runs = [(0, size)]
                for offset, length in runs:
                    self._tracker.protect(host_pid, start + offset, length)

    def _plan(self, found: Found, *, running: bool) -> tuple[bytes, Loaded]:
        base, regions, contents = self.loaded.zygote, found.regions, found.contents
        with frames.pagemap_of(base.pid) as base_map:
            inherited = Base(
                self.loaded.regions,
                base.arena,
                lambda at, size: frames.in_memory(base_map, base.arena + at, size)[0],
            )
            steps, new = make_plan(regions, contents, base.child_arena, inherited, running=running)
        return steps, Loaded(base, tuple(regions), found.size, new)
