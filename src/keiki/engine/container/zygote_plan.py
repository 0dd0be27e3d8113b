"""Works out how a fork of one zygote becomes the next, reading only the pages that differ."""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from keiki.engine.container import frames
from keiki.engine.container.frames import ABSENT, Frames, Mask
from keiki.engine.container.linux import HUGE_PAGE, PAGE
from keiki.engine.container.regions import Region, inheritance, lay_out

_HEAD = struct.Struct("6Q")
_REGION = struct.Struct("11Q")
_PATCH = struct.Struct("2Q")
_STEP = struct.Struct("7Q")
_PACK = struct.Struct("Q")
# The kernel frees the rest of a pack only when memory is short.
_MOST_UNUSED = HUGE_PAGE // 8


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
    offsets, base_offsets = lay_out(regions), lay_out(base.regions)
    packs = _packs(regions, offsets, contents, base)
    table: list[bytes] = []
    patches: list[bytes] = []
    steps, new_pages, end = [], sum(packs.values()) // PAGE, 0
    for index, (region, offset) in enumerate(zip(regions, offsets, strict=True)):
        content = contents[index]
        before = np.zeros_like(content.frames)
        source = size = 0
        if inherited := inheritance(region, base.regions):
            at, size = base_offsets[inherited.index] + inherited.offset, inherited.size
            before[: size // PAGE] = base.frames_at(at, size)
            source = base.arena + at
        gap = offset - end if packs.keys() & _huge_pages(end, offset) else 0
        end = offset + region.size
        own = arena + offset, region.size, gap, source, size
        table.append(_REGION.pack(*own, *_borrowed(region, patches), 0))
        had, has = before != ABSENT, content.frames != ABSENT
        wanted = has & ~frames.same(content.frames, before)
        # The holes of a borrowing region stand for data, and the kernel may fill one with zeros.
        had_holes = inherited and base.regions[inherited.index].borrowing
        if content.unwritten is not None and not had_holes:
            wanted &= ~(content.unwritten & had)
        new_pages += int(np.count_nonzero(wanted))
        unwanted = had & ~has
        for pack in packs.keys() & _huge_pages(offset, end):
            part = _part(pack, offset)
            unwanted[part] = ~has[part]
        steps += [_STEP.pack(_Step.DROP, index, *run, 0, 0, 0) for run in frames.runs(unwanted)]
        for kind, pages in _ways_to_read(content, wanted):
            for compare, chosen in (True, pages & had), (False, pages & ~had):
                steps += [
                    _STEP.pack(kind, index, at, n, content.position + at, content.host_pid, compare)
                    for at, n in frames.runs(chosen)
                ]
    head = _HEAD.pack(arena, len(table), len(patches), len(steps), len(packs), running)
    return b"".join([head, *table, *patches, *steps, *map(_PACK.pack, packs)]), new_pages * PAGE


def _packs(
    regions: Sequence[Region], offsets: Sequence[int], contents: Sequence[Content], base: Base
) -> dict[int, int]:
    """The arena's huge pages that several new regions all but fill, and the bytes unused in each.

    The kernel forks and unmaps the parts of one huge page many times faster than separate pages.
    """
    used: Counter[int] = Counter()
    taken, end = set(), 0
    for region, offset, content in zip(regions, offsets, contents, strict=True):
        touched = _huge_pages(offset, end := offset + region.size)
        for pack in {touched[0], touched[-1]}:
            if inheritance(region, base.regions):
                taken.add(pack)
            used[pack] += int(np.count_nonzero(content.frames[_part(pack, offset)])) * PAGE
    return {
        pack: unused
        for pack, size in used.items()
        if 0 < (unused := HUGE_PAGE - size) <= _MOST_UNUSED
        and pack not in taken
        and pack + HUGE_PAGE <= end
    }


def _huge_pages(start: int, end: int) -> range:
    return range(start - start % HUGE_PAGE, end, HUGE_PAGE)


def _part(pack: int, offset: int) -> slice:
    """The pages that lie in a pack, of the region at `offset`."""
    return slice(max(pack - offset, 0) // PAGE, (pack + HUGE_PAGE - offset) // PAGE)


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
