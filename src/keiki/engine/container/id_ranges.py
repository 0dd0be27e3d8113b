"""Gives every running machine host user IDs of its own.

Stored files carry the guest's own IDs, and an idmapped mount shifts them to the range in use.
"""

import fcntl
import os
import struct
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.criu_messages import MESSAGES, write_image
from keiki.errors import CapacityError

ID_COUNT = 65536
USERNS_IMAGE = "userns.img"
RUN_FOLDER = Path("/run/keiki")

_FIRST_ID = 1 << 30
_RANGES = 8192
_CLAIMS = RUN_FOLDER / "id-range-owners"
_OWNER_BYTES = 1024
_USERNS_MAGIC = struct.pack("II", 0x54564319, 0x55474906)


@dataclass(frozen=True)
class IdRange:
    first: int
    idmap: int
    """A user namespace that nothing runs in, for idmapped mounts."""
    work: Path
    """CRIU's working folder for restores into this range."""


class IdRanges:
    """Ranges are kept once made, because making one takes a process. Safe across threads."""

    def __init__(self, work: Path, owner: str) -> None:
        """`owner` is a path that exists for as long as a machine may be using a range."""
        self._work = work
        self._owner = os.fsencode(owner)
        self._adopted: set[int] = set()
        self._free: list[IdRange] = []
        self._made: list[IdRange] = []
        self._next = 0
        self._skipped: list[int] = []
        self._lock = threading.Lock()
        _CLAIMS.parent.mkdir(0o700, exist_ok=True)
        self._claims = os.open(_CLAIMS, os.O_RDWR | os.O_CREAT, 0o600)

    def take(self) -> IdRange:
        with self._lock:
            if self._free:
                return self._free.pop()
        return self._make()

    def give_back(self, ids: IdRange) -> None:
        with self._lock:
            self._free.append(ids)

    def adopt(self, first: int) -> None:
        """Keep off the range of a machine that an earlier daemon started."""
        self._adopted.add((first - _FIRST_ID) // ID_COUNT)

    def end_adoption(self, first: int) -> None:
        with self._lock:
            self._adopted.remove(index := (first - _FIRST_ID) // ID_COUNT)
            if index < self._next:
                self._skipped.append(index)

    def prepare(self, count: int) -> None:
        for _ in range(count):
            self.give_back(self._make())

    def close(self) -> None:
        for ids in self._made:
            os.close(ids.idmap)
        os.close(self._claims)

    def _make(self) -> IdRange:
        first = _FIRST_ID + self._claim() * ID_COUNT
        work = self._work / str(first)
        work.mkdir(0o700)
        extents = [MESSAGES["IdExtent"](first=0, lower_first=first, count=ID_COUNT)]
        userns = MESSAGES["Userns"](uid_map=extents, gid_map=extents)
        write_image(work / USERNS_IMAGE, _USERNS_MAGIC, [userns])
        self._made.append(ids := IdRange(first, _idmap(first), work))
        return ids

    def _claim(self) -> int:
        """A host-wide file names each range's owner, and outlasts a daemon as its machines do."""
        with self._lock:
            fcntl.flock(self._claims, fcntl.LOCK_EX)
            try:
                while self._skipped or self._next < _RANGES:
                    if self._skipped:
                        index = self._skipped.pop()
                    else:
                        index, self._next = self._next, self._next + 1
                    at = index * _OWNER_BYTES
                    owner = os.pread(self._claims, _OWNER_BYTES, at).rstrip(b"\0")
                    taken = owner != self._owner and os.path.exists(owner)
                    if not taken and index not in self._adopted:
                        os.pwrite(self._claims, self._owner.ljust(_OWNER_BYTES, b"\0"), at)
                        return index
            finally:
                fcntl.flock(self._claims, fcntl.LOCK_UN)
        raise CapacityError(f"All {_RANGES} user ID ranges of this host are in use")


def _idmap(first: int) -> int:
    argv = ["unshare", "--user", "cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={}) as holder:
        assert holder.stdin and holder.stdout
        os.write(holder.stdin.fileno(), b".")
        holder.stdout.read(1)  # the echo shows that the namespace exists
        for name in "uid_map", "gid_map":
            # Overlayfs makes its own files as the host's root, which therefore needs an ID too.
            linux.write_text(f"/proc/{holder.pid}/{name}", f"0 {first} {ID_COUNT}\n{ID_COUNT} 0 1")
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
