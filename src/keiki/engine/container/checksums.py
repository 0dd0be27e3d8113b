"""Finds damage to what is stored. The sums are a stored format, and no defence against root."""

import errno
import functools
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_intdigest

from keiki.engine.container import linux, upper_changes
from keiki.engine.container.file_tree import FOLDER, READ, Entry
from keiki.engine.container.pool import new_name
from keiki.errors import EngineError

CHUNK = 256 << 10
_ZEROS = bytes(CHUNK)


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


def of_chunk(data: memoryview) -> int:
    """Of memory. Zeros sum to 0, whether or not they have pages."""
    return xxh3_64_intdigest(data) ^ _sum_of_zeros(data.nbytes)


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
        if not _ZEROS.startswith(data := os.pread(fd, CHUNK, offset)):
            digest.update(b" %d " % offset)
            digest.update(data)
    return digest.digest()


def _chunks_with_data(fd: int, size: int) -> Iterator[int]:
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // CHUNK * CHUNK
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield offset
        offset += CHUNK
