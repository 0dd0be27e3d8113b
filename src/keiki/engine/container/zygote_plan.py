"""Works out how a fork of one zygote becomes the next, reading only the pages that differ."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from keiki.engine.container import frames
from keiki.engine.container.frames import ABSENT, Frames, Mask
from keiki.engine.container.linux import HUGE_PAGE, PAGE
from keiki.engine.container.regions import Region, inheritance, lay_out

_HEAD = struct.Struct("3Q")
_REGION = struct.Struct("6Q")
_STEP = struct.Struct("7Q")


class _Step(IntEnum):
    DROP = 0
    READ_FILE = 1
    READ_SHARED = 2
    READ_OWNED = 3


@dataclass(frozen=True)
class Content:
    """Where a region's bytes are now: at an offset of the pages file, or in a frozen process."""

    frames: Frames
    position: int
    host_pid: int = 0
    exclusive: Mask | None = None


@dataclass(frozen=True)
class Base:
    """The zygote that will be forked."""

    regions: Sequence[Region]
    arena: int
    frames_at: Callable[[int, int], Frames]
    """Takes an offset in its arena and a size. In the same terms as each Content's frames."""


def make_plan(
    regions: Sequence[Region], contents: Sequence[Content], arena: int, base: Base
) -> tuple[bytes, int]:
    """The plan for zygote.c, and at most how many bytes of new memory it takes."""
    base_offsets = lay_out(base.regions)
    largest = {r.pid: r for r in sorted(regions, key=lambda r: r.size) if r.size >= HUGE_PAGE}
    table, steps, new_pages = [], [], 0
    for index, (region, offset) in enumerate(zip(regions, lay_out(regions), strict=True)):
        content = contents[index]
        before = np.zeros_like(content.frames)
        source = size = 0
        if inherited := inheritance(region, base.regions):
            at, size = base_offsets[inherited.index] + inherited.offset, inherited.size
            before[: size // PAGE] = base.frames_at(at, size)
            source = base.arena + at
        aligned_pid = region.pid if largest.get(region.pid) is region else 0
        phase = (region.start - region.premap_offset) % HUGE_PAGE
        table.append(_REGION.pack(arena + offset, region.size, source, size, aligned_pid, phase))
        had, has = before != ABSENT, content.frames != ABSENT
        wanted = has & ~frames.same(content.frames, before)
        new_pages += int(np.count_nonzero(wanted))
        steps += [_STEP.pack(_Step.DROP, index, *run, 0, 0, 0) for run in frames.runs(had & ~has)]
        for kind, pages in _ways_to_read(content, wanted):
            for compare, chosen in (True, pages & had), (False, pages & ~had):
                steps += [
                    _STEP.pack(kind, index, at, n, content.position + at, content.host_pid, compare)
                    for at, n in frames.runs(chosen)
                ]
    return b"".join([_HEAD.pack(arena, len(table), len(steps)), *table, *steps]), new_pages * PAGE


def _ways_to_read(content: Content, wanted: Mask) -> list[tuple[_Step, Mask]]:
    if content.exclusive is None:
        return [(_Step.READ_FILE, wanted)]
    # The fast read pins each page, which would make the guest's own copy of a shared one.
    return [
        (_Step.READ_OWNED, wanted & content.exclusive),
        (_Step.READ_SHARED, wanted & ~content.exclusive),
    ]
