"""XFS project quotas: each machine's files are a project, so a write past its limit fails.

The kernel lets only the host's own user namespace move a file to another project.
"""

import fcntl
import itertools
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keiki.engine.container import linux

BYTES_PER_FILE = 4096
"""The least that a file counts for, since empty ones take room too."""

_GET_STATE, _GET, _SET = (command << 8 | 2 for command in (0x5805, 0x800007, 0x800008))
_STATE = struct.Struct("2xH76x")
_PROJECTS_ENFORCED = 1 << 5
# Hard limit in KiB, bytes used, hard limit of inodes, inodes used, and which of them are meant.
_QUOTA = struct.Struct("Q8xQQ8xQ16xI4x")
_BOTH_LIMITS = 0x1 | 0x4
_GET_ATTRIBUTES, _SET_ATTRIBUTES = 0x801C581F, 0x401C5820
_ATTRIBUTES = struct.Struct("I8sI12s")  # flags, project
_CHILDREN_INHERIT = 0x200
# Deleting an inherited file takes a little room.
_LEAST_ROOM = 4 << 20


class Quotas:
    @classmethod
    def of(cls, folder: Path) -> "Quotas | None":
        """None unless the folder's file system enforces them."""
        try:
            with linux.opened(folder, os.O_RDONLY) as fd:
                (flags,) = _STATE.unpack(linux.control_quota(fd, _GET_STATE, 0, bytes(_STATE.size)))
        except OSError:
            return None
        return cls() if flags & _PROJECTS_ENFORCED else None

    @contextmanager
    def assigning(self, folder: Path, first_project: int, limit: int) -> Iterator[None]:
        """What is made in the folder meanwhile, and all that it ever holds, is a new project.

        The caller alone has the IDs from `first_project` on.
        """
        with linux.opened(folder, os.O_RDONLY) as fd:
            # An earlier machine's files keep their project until they are deleted.
            project = next(p for p in itertools.count(first_project) if not _used(fd, p)[1])
            flags, hints, _, rest = _attributes(fd)
            chosen = _ATTRIBUTES.pack(flags | _CHILDREN_INHERIT, hints, project, rest)
            fcntl.ioctl(fd, _SET_ATTRIBUTES, chosen)
            yield
            fcntl.ioctl(fd, _SET_ATTRIBUTES, _ATTRIBUTES.pack(flags, hints, project, rest))
            _set(fd, project, limit, limit)

    def allow(self, folder: Path, limit: int, excess: int | None) -> None:
        """Let it hold `limit` bytes, or with `excess`, that much less than it holds now."""
        with linux.opened(folder, os.O_RDONLY) as fd:
            project = _attributes(fd)[2]
            room = limit if excess is None else _used(fd, project)[0] - excess
            _set(fd, project, min(max(room, _LEAST_ROOM), limit), limit)


def _attributes(fd: int) -> tuple[int, bytes, int, bytes]:
    return _ATTRIBUTES.unpack(fcntl.ioctl(fd, _GET_ATTRIBUTES, bytes(_ATTRIBUTES.size)))


def _used(fd: int, project: int) -> tuple[int, int]:
    """Bytes and inodes."""
    try:
        found = _QUOTA.unpack(linux.control_quota(fd, _GET, project, bytes(_QUOTA.size)))
    except FileNotFoundError:
        return 0, 0
    return found[1], found[3]


def _set(fd: int, project: int, room: int, limit: int) -> None:
    request = _QUOTA.pack(room >> 10, 0, limit // BYTES_PER_FILE, 0, _BOTH_LIMITS)
    linux.control_quota(fd, _SET, project, request)
