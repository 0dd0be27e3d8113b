"""A checkpoint's regions on disk: one sparse file, laid out as a zygote's arena is.

It is whole by itself. Pages that equal the parent checkpoint's are reflinks of the parent's file,
so they take no space, and loading can tell from their blocks that it need not read them.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from keiki.engine.container import frames, linux
from keiki.engine.container.headroom import Headroom
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region, inheritance, lay_out
from keiki.engine.container.threads import in_thread
from keiki.engine.container.zygote import Zygote
from keiki.engine.container.zygote_plan import Base, Content, make_plan

_CHUNK = 4 << 20
# Shorter stretches are written, or scattered changes would split the file into tiny extents.
_MIN_REFLINK = 4 * PAGE


@dataclass(frozen=True)
class Stored:
    regions: Sequence[Region]
    file: Path


@dataclass(frozen=True)
class Resident:
    stored: Stored
    zygote: Zygote


def write(
    own: Resident, parent: Resident | None, require_room: Callable[[int], None], most_dirty: int
) -> None:
    """Write `own`'s file from its zygote. The parent's file must be complete.

    At most about `most_dirty` bytes wait for the disk, since the kernel cannot take those back.
    """
    with ExitStack() as stack:

        def opened(path: str | Path, flags: int = os.O_RDONLY) -> int:
            return stack.enter_context(linux.opened(path, flags))

        file = opened(own.stored.file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        memory, pagemap = (opened(f"/proc/{own.zygote.pid}/{n}") for n in ("mem", "pagemap"))
        if parent:
            parent_file = opened(parent.stored.file)
            parent_pagemap = opened(f"/proc/{parent.zygote.pid}/pagemap")
            parent_offsets = lay_out(parent.stored.regions)
        runs = []
        for region, offset in zip(own.stored.regions, lay_out(own.stored.regions), strict=True):
            held = frames.in_memory(pagemap, own.zygote.arena + offset, region.size)[0]
            to_write = held != frames.ABSENT
            if parent and (front := inheritance(region, parent.stored.regions)):
                there = parent_offsets[front.index] + front.offset
                theirs = frames.in_memory(parent_pagemap, parent.zygote.arena + there, front.size)
                for at, size in frames.runs(frames.same(held[: front.size // PAGE], theirs[0])):
                    if size >= _MIN_REFLINK:
                        linux.reflink(parent_file, file, there + at, size, offset + at)
                        to_write[at // PAGE : (at + size) // PAGE] = False
            runs += [(offset + at, size) for at, size in frames.runs(to_write)]
        require_room(sum(size for _, size in runs))
        buffer = memoryview(mmap.mmap(-1, _CHUNK))
        dirty = 0
        for offset, size in runs:
            for count in _transfer(memory, own.zygote.arena + offset, file, offset, size, buffer):
                if (dirty := dirty + count) > max(most_dirty, _CHUNK):
                    os.fdatasync(file)
                    dirty = 0
        os.fdatasync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


async def load(
    own: Stored, base: Zygote, base_pages: Stored | None, headroom: Headroom
) -> tuple[Zygote, int]:
    """A zygote for `own`, forked from one that holds `base_pages`, and the memory that it added."""
    with (
        linux.opened(own.file, os.O_RDONLY) as file,
        linux.opened((base_pages or own).file, os.O_RDONLY) as base_file,
    ):

        def plan() -> tuple[bytes, int]:
            contents = [
                Content(frames.on_disk(file, offset, region.size), offset)
                for region, offset in zip(own.regions, lay_out(own.regions), strict=True)
            ]
            regions = base_pages.regions if base_pages else ()
            inherited = Base(regions, base.arena, lambda *part: frames.on_disk(base_file, *part))
            return make_plan(own.regions, contents, base.child_arena, inherited)

        steps, added = await in_thread(plan)
        with headroom.taking(added):
            return await base.derive(steps, file), added


def _transfer(
    memory: int, address: int, file: int, to: int, size: int, buffer: memoryview
) -> Iterator[int]:
    """Yields the size of each write."""
    done = 0
    while done < size:
        if not (count := os.preadv(memory, [buffer[: size - done]], address + done)):
            raise ProcessLookupError("the zygote has ended")
        yield (written := os.pwrite(file, buffer[:count], to + done))
        done += written
