"""Edits a dump so that each restored process stages as few mappings as it can.

CRIU maps most memory straight into place, by code that zygote.c cannot reach. A mapping that it
stages is made earlier, through libc. Regions need that, but every child then inherits the mapping,
and it has to be moved again. So only regions are staged, and pages that a child may share.

A file that is not staged is opened after the process has taken its locks, and stays open until all
are mapped. Where either would do harm, the process stages everything.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from keiki.engine.container import criu_images, mapped_locks
from keiki.engine.container.criu_images import (
    ANON_PRIVATE,
    FILE_PRIVATE,
    MAP_ANONYMOUS,
    MAP_NORESERVE,
)
from keiki.engine.container.criu_messages import MESSAGES, read_image, write_image
from keiki.engine.container.linux import HUGE_PAGE, PAGE
from keiki.engine.container.regions import Region
from keiki.engine.container.zygote import TASK

_TASKS = "tasks"
_FIRST_PID = 1
_MAP_GROWSDOWN = 0x100
_RESERVATION = 1 << 30
_MAX_OPEN_FILES = 1000
_NOTHING = {"pgoff": 0, "shmid": 0, "prot": 0, "flags": 0, "status": 0, "fd": -1}


class _Process:
    def __init__(self, images: Path, pid: int, regions: Sequence[Region], first: int) -> None:
        """`first` is the index of its first region among the guest's."""
        self._image, self._pagemap = images / f"mm-{pid}.img", images / f"pagemap-{pid}.img"
        self._magic, (self._mm,) = read_image(self._image, "Mm")
        self._regions, self._first = regions, first
        self._indexes = {region.start: first + n for n, region in enumerate(regions)}
        self._page_runs = criu_images.remove_pages(images, pid, regions)
        self._private = {
            v.start: v for v in self._mm.vmas if v.status & (ANON_PRIVATE | FILE_PRIVATE)
        }
        self._staged = set(self._indexes)
        self._fenced = set(self._indexes)
        """These get an empty entry before them, which CRIU then tries to pair in their place."""

    def pair_with(self, parent: "_Process") -> None:
        """CRIU would stage all that the two have in common, even with no page to share."""
        if self._mm.exe_file_id != parent._mm.exe_file_id:
            return
        for start in (self._private.keys() & parent._private.keys()) - self._indexes.keys():
            ours, theirs = self._private[start], parent._private[start]
            if (ours.end, ours.shmid) != (theirs.end, theirs.shmid) or start in parent._fenced:
                continue
            if self._has_pages(ours):
                self._staged.add(start)
                parent._staged.add(start)
            else:
                self._fenced.add(start)

    def maps_many_files(self) -> bool:
        files = groupby(v.shmid for v in self._private.values() if v.status & FILE_PRIVATE)
        return sum(1 for _ in files) > _MAX_OPEN_FILES

    def stage_everything(self) -> None:
        """CRIU does so for a process that has a parent image, even an empty one."""
        (parent := self._pagemap.with_name("parent")).mkdir(exist_ok=True)
        parent.chmod(0o755)
        magic, (head, *_) = read_image(self._pagemap, "PagemapHead", "Pagemap")
        write_image(parent / self._pagemap.name, magic, [head])
        (parent / f"pages-{head.pages_id}.img").touch()
        self._staged.update(self._private)

    def save(self) -> None:
        for start, vma in self._private.items():
            if start in self._indexes:
                vma.status = vma.status & ~FILE_PRIVATE | ANON_PRIVATE
                # CRIU stages a stack that touches the mapping before it: here, the fence.
                vma.flags = vma.flags & ~MAP_ANONYMOUS | _MAP_GROWSDOWN
                vma.pgoff = self._indexes[start] * PAGE
            elif vma.status & ANON_PRIVATE and vma.end - start >= _RESERVATION:
                # CRIU may make it writable at first, which overcommit would refuse.
                vma.flags |= MAP_NORESERVE
        vmas = []
        for vma in self._mm.vmas:
            if vma.start in self._fenced and vma.status & (ANON_PRIVATE | FILE_PRIVATE):
                vmas.append(MESSAGES["Vma"](start=vma.start, end=vma.start, **_NOTHING))
            vmas.append(vma)
        self._mm.ClearField("vmas")
        self._mm.vmas.extend(vmas)
        write_image(self._image, self._magic, [self._mm])

    def placement(self) -> tuple[int, int, int]:
        """Its first region, their number, and where in a huge page its staging area should start.

        Huge pages survive a move only between addresses that are equal modulo their size.
        """
        start = max(self._regions, key=lambda r: r.size).start if self._regions else 0
        before = sum(self._private[at].end - at for at in self._staged if at < start)
        return self._first, len(self._regions), (start - before) % HUGE_PAGE

    def _has_pages(self, vma: Any) -> bool:
        runs_before_end = bisect.bisect_left(self._page_runs, (vma.end, 0))
        return runs_before_end > 0 and self._page_runs[runs_before_end - 1][1] > vma.start


def hand_over(images: Path, regions: Sequence[Region]) -> None:
    """Take the regions' pages out of the images, and name each region as zygote.c expects."""
    tree = {entry.pid: entry for entry in read_image(images / "pstree.img", "Process")[1]}
    parents, owners = restored_parents(tree.values()), [region.pid for region in regions]
    order, with_memory = list(_depth_first(parents)), set(criu_images.pids(images))
    descendants: dict[int, int] = defaultdict(int)
    for pid in reversed(order):
        descendants[parents[pid]] += descendants[pid] + 1
    processes: dict[int, _Process] = {}
    for pid in filter(with_memory.__contains__, order):
        first, end = bisect.bisect_left(owners, pid), bisect.bisect_right(owners, pid)
        processes[pid] = _Process(images, pid, regions[first:end], first)
        if parents[pid] == tree[pid].ppid and (parent := processes.get(parents[pid])):
            processes[pid].pair_with(parent)
    locking = mapped_locks.holders(images)
    for pid, process in processes.items():
        if pid in locking or process.maps_many_files():
            process.stage_everything()
        process.save()
    placements = {pid: process.placement() for pid, process in processes.items()}
    rows = (TASK.pack(p, descendants[p], *placements.get(p, (0, 0, 0))) for p in order)
    (images / _TASKS).write_bytes(b"".join(rows))


def tasks(images: Path) -> bytes:
    """The table that zygote.c takes for a restore. A dump by plain CRIU has none."""
    try:
        return (images / _TASKS).read_bytes()
    except FileNotFoundError:
        return b""


def restored_parents(tree: Iterable[Any]) -> dict[int, int]:
    """As CRIU forks them: an orphan from a stand-in, which is or descends from its leader."""
    parents: dict[int, int] = {}
    for process in tree:
        parents[process.pid] = process.ppid
        if process.ppid == _FIRST_PID and process.sid != process.pid:
            parents[process.pid] = process.sid
            parents.setdefault(process.sid, _FIRST_PID)
    return parents


def _depth_first(parents: Mapping[int, int]) -> Iterator[int]:
    children = defaultdict(list)
    for pid, parent in parents.items():
        children[parent].append(pid)
    waiting = [_FIRST_PID]
    while waiting:
        yield (pid := waiting.pop())
        waiting += children[pid]
