"""Works out how a fork of one zygote becomes the next, reading only the pages that differ."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from keiki.engine.container import frames
from keiki.engine.container.frames import ABSENT, Frames, Mask
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region, inheritance, lay_out

_HEAD = struct.Struct("5Q")
_REGION = struct.Struct("10Q")
_PATCH = struct.Struct("2Q")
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
    unwritten: Mask | None = None
    """Since the zygote that will be forked took its copy of them."""


@dataclass(frozen=True)
class Base:
    """The zygote that will be forked."""

    regions: Sequence[Region]
    arena: int
    frames_at: Callable[[int, int], Frames]
    """Takes an offset in its arena and a size. In the same terms as each Content's frames."""


def make_plan(
    regions: Sequence[Region],
    contents: Sequence[Content],
    arena: int,
    base: Base,
    *,
    running: bool = False,
) -> tuple[bytes, int]:
    """The plan for zygote.c, and at most how many bytes of new memory it takes.

    If the guest is `running`, pages that can no longer be read are left out.
    """
    base_offsets = lay_out(base.regions)
    table: list[bytes] = []
    patches: list[bytes] = []
    steps, new_pages = [], 0
    for index, (region, offset) in enumerate(zip(regions, lay_out(regions), strict=True)):
        content = contents[index]
        before = np.zeros_like(content.frames)
        source = size = 0
        if inherited := inheritance(region, base.regions):
            at, size = base_offsets[inherited.index] + inherited.offset, inherited.size
            before[: size // PAGE] = base.frames_at(at, size)
            source = base.arena + at
        own = arena + offset, region.size, source, size
        table.append(_REGION.pack(*own, *_borrowed(region, patches), 0))
        had, has = before != ABSENT, content.frames != ABSENT
        wanted = has & ~frames.same(content.frames, before)
        # The holes of a borrowing region stand for data, and the kernel may fill one with zeros.
        had_holes = inherited and base.regions[inherited.index].borrowing
        if content.unwritten is not None and not had_holes:
            wanted &= ~(content.unwritten & had)
        new_pages += int(np.count_nonzero(wanted))
        steps += [_STEP.pack(_Step.DROP, index, *run, 0, 0, 0) for run in frames.runs(had & ~has)]
        for kind, pages in _ways_to_read(content, wanted):
            for compare, chosen in (True, pages & had), (False, pages & ~had):
                steps += [
                    _STEP.pack(kind, index, at, n, content.position + at, content.host_pid, compare)
                    for at, n in frames.runs(chosen)
                ]
    head = _HEAD.pack(arena, len(table), len(patches), len(steps), running)
    return b"".join([head, *table, *patches, *steps]), new_pages * PAGE


def _borrowed(region: Region, patches: list[bytes]) -> tuple[int, ...]:
    """Appends the region's patches, and returns the fields that describe its borrowing."""
    if not region.borrowing:
        return 0, 0, 0, 0, 0
    front, first = region.borrowing.front, len(patches)
    patches += (_PATCH.pack(*patch) for patch in region.borrowing.patches)
    return front.index, front.offset, front.size, first, len(patches) - first


def _ways_to_read(content: Content, wanted: Mask) -> list[tuple[_Step, Mask]]:
    if content.exclusive is None:
        return [(_Step.READ_FILE, wanted)]
    # The fast read pins each page, which would make the guest's own copy of a shared one.
    return [
        (_Step.READ_OWNED, wanted & content.exclusive),
        (_Step.READ_SHARED, wanted & ~content.exclusive),
    ]
