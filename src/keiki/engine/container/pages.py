"""A checkpoint's regions, wherever their bytes are now: in a zygote, a frozen guest or a file."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from keiki.engine.container import frames, linux
from keiki.engine.container.linux import PAGE
from keiki.engine.container.regions import Region, lay_out
from keiki.engine.container.zygote import Zygote
from keiki.engine.container.zygote_plan import Content


@dataclass(frozen=True)
class Stored:
    regions: Sequence[Region]
    file: Path

    @property
    def sums_file(self) -> Path:
        return self.file.with_suffix(".sum")


class Pages(ExitStack):
    """Use it on a worker thread, and close it."""

    def __init__(
        self, stored: Stored, place: Literal["zygote", "guest", "file"], contents: Sequence[Content]
    ) -> None:
        super().__init__()
        self.stored = stored
        self.place = place
        self.contents = contents
        self._reading: tuple[int, int] | None = None

    @classmethod
    def in_zygote(cls, stored: Stored, zygote: Zygote) -> Self:
        with frames.pagemap_of(zygote.pid) as pagemap:
            addresses = (zygote.arena + offset for offset in lay_out(stored.regions))
            contents = [
                Content(frames.in_memory(pagemap, at, region.size)[0], at, zygote.pid)
                for region, at in zip(stored.regions, addresses, strict=True)
            ]
        return cls(stored, "zygote", contents)

    @classmethod
    def in_file(cls, stored: Stored) -> Self:
        with linux.opened(stored.file, os.O_RDONLY) as file:
            contents = [
                Content(frames.on_disk(file, offset, region.size), offset)
                for region, offset in zip(stored.regions, lay_out(stored.regions), strict=True)
            ]
        return cls(stored, "file", contents)

    def read(self, index: int, offset: int, wanted: frames.Mask) -> "np.ndarray":
        """One row for each page from `offset` in a region. Those not `wanted` are zeros."""
        content = self.contents[index]
        fd, rows = self._open(content.host_pid), np.zeros((len(wanted), PAGE // 8), np.uint64)
        for at, size in [(0, rows.nbytes)] if wanted.all() else frames.runs(wanted):
            part = rows[at // PAGE : (at + size) // PAGE]
            if os.preadv(fd, [part.data], content.position + offset + at) < size:
                raise ProcessLookupError("what held the memory has gone")
        return rows

    def _open(self, pid: int) -> int:
        """One at a time, since a guest may have thousands of processes."""
        if not self._reading or self._reading[0] != pid:
            self.close()
            path = f"/proc/{pid}/mem" if pid else self.stored.file
            self._reading = pid, self.enter_context(linux.opened(path, os.O_RDONLY))
        return self._reading[1]
