"""Users and groups, read from the image's own files. Its NSS modules suit only its own libc."""

from __future__ import annotations

import os

from keiki.guest.protocol import Refusal

_MAX_FILE = 16 << 20
_MAX_ID = 2**32 - 2


def read_small(path: str) -> bytes:
    """A file that the guest controls: it may be missing, huge or a FIFO."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return b""
    try:
        return os.read(fd, min(os.fstat(fd).st_size or 16384, _MAX_FILE))
    except OSError:
        return b""
    finally:
        os.close(fd)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID


class _Table:
    """The rows of /etc/passwd or /etc/group, parsed again only when its bytes change."""

    def __init__(self, path: str, columns: int) -> None:
        self._path = path
        self._columns = columns
        self._content = b""
        self.by_name: dict[str, list[str]] = {}
        self.by_id: dict[int, list[str]] = {}

    def refresh(self) -> None:
        content = read_small(self._path)
        if content == self._content:
            return
        self._content, self.by_name, self.by_id = content, {}, {}
        for line in os.fsdecode(content).removeprefix("\ufeff").split("\n"):
            row = line.strip().split(":")
            if len(row) >= self._columns and _is_id(row[2]) and not row[0].startswith("#"):
                self.by_name.setdefault(row[0], row)
                self.by_id.setdefault(int(row[2]), row)

    def find(self, name: str) -> list[str] | None:
        return self.by_name.get(name) or (self.by_id.get(int(name)) if _is_id(name) else None)

    def name_of(self, number: int) -> str:
        row = self.by_id.get(number)
        return row[0] if row else "root" if number == 0 else str(number)


users = _Table("/etc/passwd", 6)
groups = _Table("/etc/group", 4)


class Account:
    """`user[:group]`, each a name or a number, resolved as Docker does."""

    def __init__(self, spec: str) -> None:
        users.refresh()
        groups.refresh()
        user, _, group = spec.partition(":")
        row = users.find(user)
        if row and _is_id(row[3]):
            self.name, self.uid, self.gid = row[0], int(row[2]), int(row[3])
            self.home = row[5] or "/"
        elif user == "root" or _is_id(user):
            self.name, self.uid, self.gid = user, 0 if user == "root" else int(user), 0
            self.home = "/"
        else:
            raise Refusal("unknown_user", f"The sandbox has no user '{user}'")
        if row := groups.find(group):
            self.gid = int(row[2])
        elif group == "root" or _is_id(group):
            self.gid = 0 if group == "root" else int(group)
        elif group:
            raise Refusal("unknown_user", f"The sandbox has no group '{group}'")
        self._only_named_group = bool(group)

    def group_ids(self) -> list[int]:
        if self._only_named_group:
            return [self.gid]
        rows = groups.by_name.values()
        joined = {int(row[2]) for row in rows if row[3] and self.name in row[3].split(",")}
        return sorted(joined | {self.gid})
