"""Copies a frozen guest's anonymous memory straight into a zygote, past CRIU's images."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keiki.engine.container import criu_images, frames, linux
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region
from keiki.engine.container.zygote import MAX_SKIPS, Zygote
from keiki.engine.container.zygote_plan import Base, Content, make_plan

Area = tuple[int, int, int]
"""A host pid, a start and an end."""

_MIN_SKIPPED = 256 << 10
_MIN_REGION_PAGES = 4
# A zygote has two mappings a region, under the kernel's default limit of 65,530.
_MAX_REGIONS = 16_000
# Planning takes 8 bytes for each page of address space, used or not.
_MAX_ADDRESS_SPACE = 64 << 30


@dataclass(frozen=True)
class Planned:
    regions: tuple[Region, ...]
    plan: bytes
    shared_bytes: int
    new_bytes: int


class MissedAreasError(Exception):
    """CRIU left out areas that turned out not to suit a zygote, so the dump is incomplete."""

    def __init__(self, areas: set[Area]) -> None:
        self.areas = areas


def areas_to_skip(processes: Sequence[GuestProcess], unsuitable: Collection[Area]) -> list[Area]:
    """The mappings that CRIU need not dump, since they will be regions."""
    large = (
        (process.host_pid, start, end)
        for process in processes
        for start, end in process.anonymous_areas()
        if end - start >= _MIN_SKIPPED
    )
    chosen, room = [], _MAX_ADDRESS_SPACE
    for area in sorted((a for a in large if a not in unsuitable), key=lambda a: a[2] - a[1]):
        if (room := room - (area[2] - area[1])) < 0:
            break
        chosen.append(area)
    return chosen[-MAX_SKIPS:]


def plan(
    images: Path,
    processes: Sequence[GuestProcess],
    skipped: Collection[Area],
    base: Zygote,
    base_regions: Sequence[Region],
) -> Planned:
    host_pids = {process.pid: process.host_pid for process in processes}
    missing = set(skipped)
    count_room = _MAX_REGIONS - len(missing)
    size_room = _MAX_ADDRESS_SPACE - sum(end - start for _, start, end in missing)
    regions, contents, pages = [], [], 0
    with ExitStack() as stack:
        pagemap, open_for = -1, None
        for region in criu_images.candidates(images):
            host_pid = host_pids[region.pid]
            area = host_pid, region.start, region.start + region.size
            required = area in missing
            if not (
                required or (count_room and _MIN_REGION_PAGES * PAGE <= region.size <= size_room)
            ):
                continue
            if open_for != host_pid:
                stack.close()
                pagemap = stack.enter_context(
                    linux.opened(f"/proc/{host_pid}/pagemap", os.O_RDONLY)
                )
                open_for = host_pid
            found, exclusive = frames.in_memory(pagemap, region.start, region.size)
            present = int(np.count_nonzero(found))
            missing.discard(area)
            if present < (1 if required else _MIN_REGION_PAGES):
                continue
            if not required:
                count_room, size_room = count_room - 1, size_room - region.size
            regions.append(region)
            contents.append(Content(found, region.start, host_pid, exclusive))
            pages += present
    if missing:
        raise MissedAreasError(missing)
    with linux.opened(f"/proc/{base.pid}/pagemap", os.O_RDONLY) as base_map:
        inherited = Base(
            base_regions,
            base.arena,
            lambda at, size: frames.in_memory(base_map, base.arena + at, size)[0],
        )
        steps, new_bytes = make_plan(regions, contents, base.child_arena, inherited)
    return Planned(tuple(regions), steps, pages * PAGE, new_bytes)
