"""Folders as tar streams. One that comes from a guest is hostile."""

import io
import os
import secrets
import tarfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from keiki.errors import InvalidError, KeikiError

_CHUNK_BYTES = 1 << 20


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    def read(self, size: int = -1) -> bytes:
        """tarfile's stream takes pieces of any size."""
        return next(self._chunks, b"")


def pack(folder: Path) -> Iterator[bytes]:
    pending = bytearray()
    for piece in _pieces(folder):
        pending += piece
        if len(pending) >= _CHUNK_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def _pieces(folder: Path) -> Iterator[bytes]:
    """tarfile only describes the members: it cannot be asked for its output piece by piece."""
    describe = tarfile.TarFile(fileobj=io.BytesIO(), mode="w").gettarinfo
    waiting = sorted(os.listdir(folder), reverse=True)
    while waiting:
        path = os.path.join(folder, name := waiting.pop())
        if not (member := describe(path, name)):  # A socket
            continue
        yield member.tobuf(tarfile.GNU_FORMAT)
        if member.isdir():
            waiting += (f"{name}/{child}" for child in sorted(os.listdir(path), reverse=True))
        elif member.isfile():
            with open(path, "rb") as file:
                for start in range(0, member.size, _CHUNK_BYTES):
                    wanted = min(member.size - start, _CHUNK_BYTES)
                    if len(content := file.read(wanted)) < wanted:
                        raise KeikiError(f"{path} shrank while it was being copied.")
                    yield content
            yield bytes(-member.size % tarfile.BLOCKSIZE)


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
