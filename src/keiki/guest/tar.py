"""Unpacking a tar as its bytes arrive. `tarfile` pulls its input, so it would need a thread."""

from __future__ import annotations

import os

from keiki.guest.entries import make_folders
from keiki.guest.protocol import Refusal
from keiki.guest.upload import StagedFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator

    from keiki.guest.accounts import Account

_BLOCK = 512
_MAX_EXTENSION = 1 << 20


def _bad(reason: str) -> Refusal:
    return Refusal("invalid", f"Bad tar: {reason}")


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b" \0")
    if digits.strip(b"01234567"):
        raise _bad("a header is damaged, or the archive is compressed")
    return int(digits or b"0", 8)


def _pax_fields(data: bytes) -> dict[str, str]:
    fields = {}
    position = 0
    while position < len(data):
        length = data[position : position + 10].partition(b" ")[0]
        if not length.isdigit() or int(length) <= len(length):
            raise _bad("an extended header is damaged")
        record = data[position + len(length) + 1 : position + int(length) - 1]
        key, _, value = os.fsdecode(record).partition("=")
        fields[key] = value
        position += int(length)
    return fields


class Unpacker:
    """Reads ustar, pax and GNU archives. It skips hard links and devices, and ignores owners."""

    def __init__(self, folder: str, owner: Account) -> None:
        make_folders(folder, owner)
        if not os.path.isdir(folder):
            raise Refusal("path", f"Path '{folder}' is not a directory")
        self._root = os.path.realpath(folder)
        self._owner = owner
        self._input = memoryview(b"")
        self._staged: StagedFile | None = None
        self._inside_entry = False
        self._totals = {"files": 0, "bytes": 0}
        self._steps = self._unpack()

    def write(self, data: bytes) -> None:
        self._input = memoryview(data)
        next(self._steps, None)

    def commit(self) -> object:
        if self._inside_entry:
            raise _bad("it ends in the middle of an entry")
        return self._totals

    def discard(self) -> None:
        self._steps.close()
        if self._staged:
            self._staged.discard()

    def _pass(self, size: int, sink: Callable[[memoryview], object]) -> Generator[None]:
        while size:
            while not self._input:
                yield
            self._inside_entry = True
            piece, self._input = self._input[:size], self._input[size:]
            sink(piece)
            size -= len(piece)

    def _take(self, size: int) -> Generator[None, None, bytes]:
        data = bytearray()
        yield from self._pass(size, data.extend)
        return bytes(data)

    def _unpack(self) -> Generator[None]:
        extended: dict[str, str] = {}
        while any(header := (yield from self._take(_BLOCK))):
            if _number(header[148:156]) != sum(header) - sum(header[148:156]) + 8 * ord(" "):
                raise _bad("a header is damaged, or the archive is compressed")
            kind, size = header[156:157], _number(header[124:136])
            if kind in b"xgLK":
                if size > _MAX_EXTENSION:
                    raise _bad("an extended header is over 1 MiB")
                data = yield from self._take(size)
                if kind == b"x":
                    extended |= _pax_fields(data)
                elif kind != b"g":
                    extended["path" if kind == b"L" else "linkpath"] = _text(data)
            else:
                if not extended.get("size", "0").isdecimal():
                    raise _bad("an extended header is damaged")
                size = 0 if kind in b"123456" else int(extended.get("size", size))
                yield from self._entry(header, extended, size)
                extended = {}
            yield from self._pass(-size % _BLOCK, len)
            self._inside_entry = bool(extended)
        self._inside_entry = False

    def _entry(self, header: bytes, extended: dict[str, str], size: int) -> Generator[None]:
        prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
        name = extended.get("path") or os.path.join(prefix, _text(header[:100]))
        kind, mode = header[156:157], _number(header[100:108]) & 0o777
        if kind == b"S" or any(key.startswith("GNU.sparse.") for key in extended):
            raise _bad(f"'{name}' is stored as a sparse file. Pack it without --sparse")
        path = self._confine(os.path.normpath(os.path.join(self._root, name.lstrip("/"))), name)
        if kind == b"5" or (kind in b"0\0" and name.endswith("/")):
            if not os.path.isdir(self._confine(os.path.realpath(path), name)):
                make_folders(os.path.dirname(path), self._owner)
                os.mkdir(path)
                os.chown(path, self._owner.uid, self._owner.gid)
                os.chmod(path, mode)
        elif kind == b"2":
            self._link(path, extended.get("linkpath") or _text(header[157:257]), name)
        elif kind in b"07\0":
            path = self._confine(os.path.realpath(path), name)
            self._staged = StagedFile(path, self._owner, {}, mode)
            yield from self._pass(size, self._staged.write)
            self._staged.commit()
            self._totals["files"] += 1
            self._totals["bytes"] += size
            return
        yield from self._pass(size, len)

    def _link(self, path: str, target: str, name: str) -> None:
        if os.path.isabs(target):
            raise _bad(f"'{name}' is a symlink to an absolute path")
        folder = self._confine(os.path.realpath(os.path.dirname(path)), name)
        self._confine(os.path.normpath(os.path.join(folder, target)), name)
        make_folders(folder, self._owner)
        if os.path.lexists(path):
            os.unlink(path)
        os.symlink(target, path)
        os.chown(path, self._owner.uid, self._owner.gid, follow_symlinks=False)

    def _confine(self, path: str, name: str) -> str:
        if not (path + "/").startswith(os.path.join(self._root, "")):
            raise _bad(f"'{name}' escapes the destination")
        return path
