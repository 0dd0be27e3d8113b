"""A checkpoint's regions on disk: one sparse file, laid out as a zygote's arena is.

It is whole by itself. Pages that equal the parent checkpoint's are reflinks of the parent's file,
so they take no space, and loading can tell from their blocks that it need not read them.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext

from keiki.engine.container import frames, linux
from keiki.engine.container.checksums import DamagedError
from keiki.engine.container.headroom import Headroom
from keiki.engine.container.linux import PAGE
from keiki.engine.container.page_walk import Chunk, Walk
from keiki.engine.container.pages import Pages, Stored
from keiki.engine.container.regions import lay_out
from keiki.engine.container.threads import in_thread
from keiki.engine.container.zygote import Zygote
from keiki.engine.container.zygote_plan import Base, make_plan

_BATCH = 4 << 20
# Shorter stretches are written, or scattered changes would split the file into tiny extents.
_MIN_REFLINK = 4 * PAGE


def write(
    own: Pages, parent: Pages | None, require_room: Callable[[int], None], most_dirty: int
) -> None:
    """Write `own`'s file and its sums. The parent's must be complete.

    At most about `most_dirty` bytes wait for the disk, since the kernel cannot take those back.
    """
    walk, offsets = Walk(own, parent), lay_out(own.stored.regions)
    parent_offsets = lay_out(parent.stored.regions if parent else ())
    with (
        linux.opened(own.stored.file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file,
        linux.opened(parent.stored.file, os.O_RDONLY) if parent else nullcontext(-1) as source,
    ):
        # XFS sets blocks aside beyond the end of a file that grows, which would fill its holes.
        os.ftruncate(file, offsets[-1] + own.stored.regions[-1].size)
        written = checked = synced = 0
        for region, offset in zip(walk, offsets, strict=True):
            for chunk in region.chunks():
                if written >= checked:
                    require_room(_BATCH)
                    checked = written + _BATCH
                written += _write_chunk(file, offset + chunk.offset, chunk)
                if written - synced > max(most_dirty, _BATCH):
                    os.fdatasync(file)
                    synced = written
            if front := region.front:
                there = parent_offsets[front.index] + front.offset
                for at, size in frames.runs(region.shared):
                    linux.reflink(source, file, there + at, size, offset + at)
        os.fdatasync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    own.stored.sums_file.write_bytes(walk.sums.tobytes())


async def load(
    own: Stored, base: Zygote, base_pages: Stored | None, headroom: Headroom
) -> tuple[Zygote, int]:
    """A zygote for `own`, forked from one that holds `base_pages`, and the memory that it added."""

    def plan() -> tuple[bytes, int]:
        with linux.opened((base_pages or own).file, os.O_RDONLY) as base_file:
            regions = base_pages.regions if base_pages else ()
            inherited = Base(regions, base.arena, lambda *part: frames.on_disk(base_file, *part))
            contents = Pages.in_file(own).contents
            return make_plan(own.regions, contents, base.child_arena, inherited)

    def check(zygote: Zygote) -> None:
        with Pages.in_zygote(own, zygote) as pages:
            walk = Walk(pages, Pages.in_zygote(base_pages, base) if base_pages else None)
            for region in walk:
                for _ in region.chunks():
                    pass
        if walk.sums.tobytes() != own.sums_file.read_bytes():
            raise DamagedError("its memory does not match its checksum")

    steps, added = await in_thread(plan)
    with linux.opened(own.file, os.O_RDONLY) as file, headroom.taking(added, budgeted=True):
        zygote = await base.derive(steps, file)
    try:
        await in_thread(check, zygote)
    except BaseException:
        zygote.close()
        raise
    return zygote, added


def _write_chunk(file: int, offset: int, chunk: Chunk) -> int:
    """Writes what will not be a reflink, and says how much that was."""
    for at, size in frames.runs(chunk.shared):
        if size < _MIN_REFLINK:
            chunk.shared[at // PAGE : (at + size) // PAGE] = False
    runs = frames.runs(chunk.held & ~chunk.shared)
    for at, size in runs:
        data = chunk.rows.data.cast("B")[at : at + size]
        while data:  # A short write is followed by its error.
            data = data[os.pwrite(file, data, offset + at + size - len(data)) :]
    return sum(size for _, size in runs)
