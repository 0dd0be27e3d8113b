"""Finds damage to what is stored. The sums are a stored format, and no defence against root."""

import errno
import functools
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from keiki.engine.container import frames, linux, upper_changes
from keiki.engine.container.file_tree import FOLDER, READ, Entry
from keiki.engine.container.linux import PAGE
from keiki.engine.container.pages_file import Resident
from keiki.engine.container.pool import new_name
from keiki.engine.container.regions import Region, inheritance, lay_out
from keiki.errors import EngineError

Sums = NDArray[np.uint64]

_CHUNK = 256 << 10
_ZEROS = bytes(_CHUNK)


class DamagedError(EngineError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The stored snapshot is damaged: {what}",
            hint="Delete it, or restore the data folder from a backup.",
        )


def of_tree(top: Path) -> str:
    """Covers names, owners, modes and contents, and so is the same for a faithful copy."""
    digest = xxh3_64()
    with linux.opened(top, FOLDER) as fd:
        _add_folder(digest, fd, upper_changes.scan(top).root, {})
    return digest.hexdigest()


def seal_tree(top: Path) -> None:
    """Put the sum of a tree that no longer changes beside it, unless it is there."""
    if not (file := top.with_suffix(".sum")).exists():
        draft = top.with_name(new_name())
        draft.write_text(of_tree(top))
        draft.rename(file)


def check_tree(top: Path, what: str) -> None:
    try:
        if of_tree(top).encode() != top.with_suffix(".sum").read_bytes():
            raise DamagedError(f"its {what} do not match their checksum")
    except OSError as error:
        raise DamagedError(f"its {what} cannot be read ({error.strerror})") from error


def seal_root(top: Path) -> None:
    if not top.with_suffix(".sum").exists():
        seal_tree(top)
        top.with_suffix(".checked").write_text(linux.boot_id())


def check_root(top: Path, what: str) -> None:
    """`check_tree` once for each boot of the host: a root is too large to read at every start."""
    note = top.with_suffix(".checked")
    if not (note.exists() and note.read_bytes() == linux.boot_id().encode()):
        check_tree(top, what)
        with suppress(OSError):  # a full disk
            note.write_text(linux.boot_id())


def of_memory(own: Resident, parent: Resident | None) -> Sums:
    """One sum for each chunk of each region, from the zygote.

    A chunk whose pages are the parent's takes the parent's sum, so only what changed is read.
    """
    regions = own.stored.regions
    starts = _first_chunks(regions)
    sums = np.zeros(starts[-1], np.uint64)
    with ExitStack() as stack:
        memory, pagemap = (
            stack.enter_context(linux.opened(f"/proc/{own.zygote.pid}/{name}", os.O_RDONLY))
            for name in ("mem", "pagemap")
        )
        inherited = _Inherited(parent, stack) if parent else None
        for region, offset, first in zip(regions, lay_out(regions), starts, strict=False):
            address, ours = own.zygote.arena + offset, sums[first:]
            held = frames.in_memory(pagemap, address, region.size)[0]
            to_read = _any_in_chunk(held != frames.ABSENT)
            if inherited:
                inherited.take_over(region, held, ours, to_read)
            for chunk in np.flatnonzero(to_read).tolist():
                size = min(_CHUNK, region.size - chunk * _CHUNK)
                if len(data := os.pread(memory, size, address + chunk * _CHUNK)) < size:
                    raise ProcessLookupError("the zygote has ended")
                # Zeros sum to 0, whether or not they have pages.
                ours[chunk] = xxh3_64_intdigest(data) ^ _sum_of_zeros(size)
    return sums


def seal_memory(own: Resident, parent: Resident | None) -> None:
    _sums_file(own).write_bytes(of_memory(own, parent).tobytes())


def check_memory(own: Resident, parent: Resident | None) -> None:
    if of_memory(own, parent).tobytes() != _sums_file(own).read_bytes():
        raise DamagedError("its memory does not match its checksum")


class _Inherited:
    def __init__(self, parent: Resident, stack: ExitStack) -> None:
        self._regions = parent.stored.regions
        self._offsets = [parent.zygote.arena + offset for offset in lay_out(self._regions)]
        self._starts = _first_chunks(self._regions)
        self._sums = np.frombuffer(_sums_file(parent).read_bytes(), np.uint64)
        pagemap = f"/proc/{parent.zygote.pid}/pagemap"
        self._pagemap = stack.enter_context(linux.opened(pagemap, os.O_RDONLY))

    def take_over(
        self, region: Region, held: frames.Frames, sums: Sums, to_read: frames.Mask
    ) -> None:
        front = inheritance(region, self._regions)
        if not front or front.offset % _CHUNK or not (count := front.size // _CHUNK):
            return
        address = self._offsets[front.index] + front.offset
        theirs = frames.in_memory(self._pagemap, address, count * _CHUNK)[0]
        kept = ~_any_in_chunk((held[: len(theirs)] != theirs) | (theirs == frames.UNKNOWN))
        first = self._starts[front.index] + front.offset // _CHUNK
        sums[:count][kept] = self._sums[first : first + count][kept]
        to_read[:count][kept] = False


def _sums_file(memory: Resident) -> Path:
    return memory.stored.file.with_suffix(".sum")


def _first_chunks(regions: Sequence[Region]) -> list[int]:
    return [0, *accumulate(-(-region.size // _CHUNK) for region in regions)]


def _any_in_chunk(pages: frames.Mask) -> frames.Mask:
    return np.logical_or.reduceat(pages, np.arange(0, len(pages), _CHUNK // PAGE))


@functools.cache
def _sum_of_zeros(size: int) -> int:
    return xxh3_64_intdigest(_ZEROS[:size])


def _add_folder(digest: xxh3_64, fd: int, folder: Entry, linked: dict[int, bytes]) -> None:
    for name, entry in sorted((folder.children or {}).items()):
        status = entry.status
        assert status
        digest.update(b"%d %d %d " % (status.st_mode, status.st_uid, status.st_gid))
        digest.update(os.fsencode(name) + b"\0")
        for mark, value in sorted(entry.marks.items()):
            digest.update(b"%b=%b\0" % (mark.encode(), value))
        if entry.children is not None:
            with linux.opened(name, FOLDER, fd) as inner:
                _add_folder(digest, inner, entry, linked)
        elif stat.S_ISLNK(status.st_mode):
            digest.update(os.readlink(os.fsencode(name), dir_fd=fd))
        elif stat.S_ISREG(status.st_mode):
            if status.st_ino not in linked:
                with linux.opened(name, READ, fd) as file:
                    linked[status.st_ino] = _of_file(file, status.st_size)
            digest.update(linked[status.st_ino])
        digest.update(b"\0")


def _of_file(fd: int, size: int) -> bytes:
    """Leaves out chunks of zeros, so that holes cost nothing, and a copy may have others."""
    digest = xxh3_64(b"%d" % size)
    for offset in _chunks_with_data(fd, size):
        if not _ZEROS.startswith(data := os.pread(fd, _CHUNK, offset)):
            digest.update(b" %d " % offset)
            digest.update(data)
    return digest.digest()


def _chunks_with_data(fd: int, size: int) -> Iterator[int]:
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // _CHUNK * _CHUNK
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield offset
        offset += _CHUNK
