"""A checkpoint's regions on disk: one sparse file, laid out as a zygote's arena is.

It is whole by itself. Pages that equal the parent checkpoint's are reflinks of the parent's file,
so they take no space, and loading can tell from their blocks that it need not read them.
"""

import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from keiki.engine.container import frames, linux
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region, inheritance, lay_out
from keiki.engine.container.zygote import Zygote

_CHUNK = 4 << 20
# Shorter stretches are written, or scattered changes would split the file into tiny extents.
_MIN_REFLINK = 4 * PAGE


@dataclass(frozen=True)
class Resident:
    regions: Sequence[Region]
    zygote: Zygote
    file: Path


def write_pages(own: Resident, parent: Resident | None) -> None:
    """Write `own.file` from its zygote. `parent.file` must be complete."""
    with ExitStack() as stack:

        def opened(path: str | Path, flags: int = os.O_RDONLY) -> int:
            return stack.enter_context(linux.opened(path, flags))

        file = opened(own.file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        memory, pagemap = (opened(f"/proc/{own.zygote.pid}/{n}") for n in ("mem", "pagemap"))
        buffer = memoryview(mmap.mmap(-1, _CHUNK))
        if parent:
            parent_file = opened(parent.file)
            parent_pagemap = opened(f"/proc/{parent.zygote.pid}/pagemap")
            parent_offsets = lay_out(parent.regions)
        for region, offset in zip(own.regions, lay_out(own.regions), strict=True):
            address = own.zygote.arena + offset
            held = frames.in_memory(pagemap, address, region.size)[0]
            to_write = held != frames.ABSENT
            if parent and (front := inheritance(region, parent.regions)):
                there = parent_offsets[front.index] + front.offset
                theirs = frames.in_memory(parent_pagemap, parent.zygote.arena + there, front.size)
                for at, size in frames.runs(frames.same(held[: front.size // PAGE], theirs[0])):
                    if size >= _MIN_REFLINK:
                        linux.reflink(parent_file, file, there + at, size, offset + at)
                        to_write[at // PAGE : (at + size) // PAGE] = False
            for at, size in frames.runs(to_write):
                _transfer(memory, address + at, file, offset + at, size, buffer)


def _transfer(memory: int, address: int, file: int, to: int, size: int, buffer: memoryview) -> None:
    done = 0
    while done < size:
        if not (count := os.preadv(memory, [buffer[: size - done]], address + done)):
            raise ProcessLookupError("the zygote has ended")
        done += os.pwrite(file, buffer[:count], to + done)
