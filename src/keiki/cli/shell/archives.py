"""Folders as tar streams. One that comes from a guest is hostile."""

import io
import os
import secrets
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from keiki.errors import InvalidError

_CHUNK_BYTES = 1 << 20


class _Writer(io.RawIOBase):
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._send(bytes(data))
        return len(data)


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    def read(self, size: int = -1) -> bytes:
        """tarfile's stream takes pieces of any size."""
        return next(self._chunks, b"")


def pack(folder: Path, send: Callable[[bytes], None]) -> None:
    writer = io.BufferedWriter(_Writer(send), _CHUNK_BYTES)
    with writer, tarfile.open(fileobj=writer, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name)


def unpack(chunks: Iterator[bytes], folder: Path) -> None:
    """Write files, folders and links beneath `folder`, and never through a link that leaves it.

    tarfile's own filter needs Python 3.11.4, and refuses the absolute links that any venv has.
    """
    folder.mkdir(parents=True, exist_ok=True)
    root = folder.resolve()
    written: dict[str, Path] = {}
    with tarfile.open(fileobj=_Reader(chunks), mode="r|") as archive:
        for member in archive:
            path = _within(root, member.name)
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif member.issym():
                path.unlink(missing_ok=True)
                path.symlink_to(member.linkname)
            elif member.islnk():
                original = written.get(member.linkname)
                if original is None or original.resolve() != original:
                    raise _escape(member.name)
                with original.open("rb") as file:
                    write_file(path, iter(partial(file.read, _CHUNK_BYTES), b""), member.mode)
            elif member.isfile() and (content := archive.extractfile(member)):
                write_file(path, iter(partial(content.read, _CHUNK_BYTES), b""), member.mode)
                written[member.name] = path


def write_file(path: Path, chunks: Iterable[bytes], mode: int) -> None:
    """Whole or not at all. A link at `path` is replaced, not followed."""
    draft = path.with_name(f".keiki-{secrets.token_hex(8)}")
    # Never set-user-ID, and the umask has the last word.
    opener = partial(os.open, mode=mode & 0o777 | 0o600)
    try:
        file = open(draft, "xb", opener=opener)  # noqa: SIM115
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            file.writelines(chunks)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _within(root: Path, name: str) -> Path:
    path = root / name
    if path == root:
        return root
    parent = Path(os.path.realpath(path.parent))
    if path.name == ".." or not parent.is_relative_to(root):
        raise _escape(name)
    return parent / path.name


def _escape(name: str) -> InvalidError:
    return InvalidError(f"The sandbox sent {name!r}, which leads out of the target folder.")
