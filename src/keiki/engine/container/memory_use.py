"""How much memory a guest holds, inherited and private together.

Its control group is charged only for the pages that it touched first. Taking what it inherited off
the group's limit would be wrong, since a page that it rewrites replaces the inherited one.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keiki.engine.container import frames, linux
from keiki.engine.container.cgroups import Cgroup
from keiki.engine.container.linux import PAGE

_AREA = re.compile(r"^(\w+)-(\w+) .*\n(?:[A-Z].*\n)*?Anonymous: +(\d+)", re.MULTILINE)
_CHUNK = 1 << 30
# Reading an area costs by its size, used or not. Past these, its pages count as its own alone.
_SPARSEST = 64
_SPARSE_ADDRESS_SPACE = 64 << 30


@dataclass(frozen=True)
class Holder:
    pid: int
    task: str
    """The folder in /proc that shows its memory."""
    anonymous: int


def holders(pids: Iterable[int]) -> list[Holder]:
    found = []
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            holder = _holder(pid, f"/proc/{pid}")
            if holder is None:  # its first thread has ended, and others may not have
                threads = os.listdir(f"/proc/{pid}/task")
                holder = _holder(pid, f"/proc/{pid}/task/{threads[-1]}") if threads else None
            if holder:
                found.append(holder)
    return found


def at_most(cgroup: Cgroup, inherited: int) -> int:
    """Exact, unless processes that have rewritten inherited pages also share some."""
    use = cgroup.memory()
    if not inherited:
        return use.private
    summed = sum(holder.anonymous for holder in holders(cgroup.pids()))
    return use.shared + min(use.anonymous + inherited, summed)


def exactly(cgroup: Cgroup) -> int:
    """Counts each page frame once. Slow, and only as exact as the guest is still."""
    distinct: NDArray[np.uint64] = np.empty(0, np.uint64)
    waiting: list[NDArray[np.uint64]] = []
    unshared, sparse_room = 0, _SPARSE_ADDRESS_SPACE
    for holder in holders(cgroup.pids()):
        with (
            suppress(FileNotFoundError, ProcessLookupError),
            linux.opened(f"{holder.task}/pagemap", os.O_RDONLY) as pagemap,
        ):
            for start, end, used in _areas(holder):
                if end - start > used * _SPARSEST:
                    if end - start > sparse_room:
                        unshared += used
                        continue
                    sparse_room -= end - start
                for at in range(start, end, _CHUNK):
                    found, alone = frames.in_memory(pagemap, at, min(_CHUNK, end - at))
                    there = found != frames.ABSENT
                    alone |= found == frames.UNKNOWN
                    unshared += int(np.count_nonzero(there & alone)) * PAGE
                    waiting.append(found[there & ~alone])
        if sum(map(len, waiting)) > len(distinct):
            distinct, waiting = _united([distinct, *waiting]), []
    return unshared + len(_united([distinct, *waiting])) * PAGE + cgroup.memory().shared


def held(cgroup: Cgroup, inherited: int, limit: int) -> int:
    """No more exact than it takes to compare it with `limit`."""
    if (most := cgroup.memory().private + inherited) <= limit:
        return most
    if (most := at_most(cgroup, inherited)) <= limit:
        return most
    # A process that ends during the count would be counted along with what took its place.
    return min(exactly(cgroup), at_most(cgroup, inherited))


def _holder(pid: int, task: str) -> Holder | None:
    size, resident, of_files = map(int, linux.read_text(f"{task}/statm").split()[:3])
    return Holder(pid, task, (resident - of_files) * PAGE) if size else None


def _areas(holder: Holder) -> list[tuple[int, int, int]]:
    found = _AREA.findall(linux.read_text(f"{holder.task}/smaps"))
    return [(int(a, 16), int(b, 16), int(kib) << 10) for a, b, kib in found if kib != "0"]


def _united(parts: list[NDArray[np.uint64]]) -> NDArray[np.uint64]:
    ordered = np.sort(np.concatenate(parts))
    first: NDArray[np.uint64] = ordered[np.diff(ordered, prepend=frames.ABSENT) != 0]
    return first
