"""Keeps the pages that a guest process shares with its parent from being held twice.

One zygote cannot map a page twice. But a restored child starts as a fork of its restored parent,
so it can take the parent's mapping and patch it. Patches are private to each machine, so this pays
only where they are small, or where holding both would not fit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from keiki.engine.container import frames
from keiki.engine.container.frames import ABSENT, Mask
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Borrowing, Inheritance, Region, inheritance
from keiki.engine.container.zygote_plan import Content

_MIN_SHARED_PAGES = 64
_SHARED_PER_PATCHED = 16


@dataclass(frozen=True)
class _Likeness:
    index: int
    front: Inheritance
    differing: Mask
    shared: int

    @property
    def patched(self) -> int:
        return int(np.count_nonzero(self.differing))


def share_with_parents(
    regions: list[Region], contents: list[Content], parents: Mapping[int, int], limit: int
) -> None:
    """Edits both lists. `parents` is by guest pid, and `limit` is the guest's memory in bytes."""
    likenesses = [
        found
        for index, region in enumerate(regions)
        # CRIU may restore a child of PID 1 under another process, to get its session right.
        if (parent := parents[region.pid]) > 1
        and (found := _likeness(index, parent, regions, contents))
    ]
    duplicated = sum(likeness.shared for likeness in likenesses)
    distinct = sum(int(np.count_nonzero(content.frames)) for content in contents) - duplicated
    slack = (limit // PAGE - distinct) // 2
    for likeness in sorted(likenesses, key=lambda found: found.patched / found.shared):
        if likeness.patched * _SHARED_PER_PATCHED > likeness.shared and duplicated <= slack:
            break
        duplicated -= likeness.shared
        index, content = likeness.index, contents[likeness.index]
        borrowing = Borrowing(likeness.front, tuple(frames.runs(likeness.differing)))
        regions[index] = replace(regions[index], borrowing=borrowing)
        contents[index] = replace(
            content, frames=np.where(likeness.differing, content.frames, ABSENT)
        )


def _likeness(
    index: int, parent: int, regions: Sequence[Region], contents: Sequence[Content]
) -> _Likeness | None:
    if not (front := inheritance(replace(regions[index], pid=parent), regions)):
        return None
    ours, theirs = contents[index].frames, np.zeros_like(contents[index].frames)
    first, count = front.offset // PAGE, front.size // PAGE
    theirs[:count] = contents[front.index].frames[first : first + count]
    same = frames.same(ours, theirs)
    if (shared := int(np.count_nonzero(same))) < _MIN_SHARED_PAGES:
        return None
    return _Likeness(index, front, ~same & ((ours != ABSENT) | (theirs != ABSENT)), shared)
