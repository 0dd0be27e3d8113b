"""What a guest has yet to read that a dump does not carry, and making up for it in each copy.

Queued inotify events are dropped, so the copy gets the overflow event that tells a program to look
for itself. A position in a folder means nothing in another layer, so it is found again by name.
"""

import fcntl
import os
import struct
import tempfile
import termios
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter

from keiki.engine.container import guest_processes, linux
from keiki.engine.container.guest_processes import GuestProcess
from keiki.errors import EngineError

MAX_NAMES = 2_000_000
_FILE = "unread.json"
_IN_ACCESS, _IN_MODIFY = 0x1, 0x2
_EVENT_SIZE = 16


@dataclass
class Unread:
    """By guest pid and descriptor."""

    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    events: list[tuple[int, int]] = field(default_factory=list)
    names: list[tuple[int, int, set[bytes]]] = field(default_factory=list)
    """What is left of each folder that is being listed."""


def find(processes: Iterable[GuestProcess]) -> Unread:
    """The processes must be frozen."""
    found, room = Unread(), MAX_NAMES
    for process in processes:
        for number, link in guest_processes.descriptors(process.host_pid):
            if link == "anon_inode:inotify":
                with _borrowed(process.host_pid, number) as fd:
                    if _queued(fd):
                        found.events.append((process.pid, number))
            elif link.startswith("/") and _is_being_listed(process.host_pid, number):
                with _borrowed(process.host_pid, number) as fd:
                    position = os.lseek(fd, 0, os.SEEK_CUR)
                    try:
                        left = {name for name, _ in islice(linux.folder_entries(fd), room + 1)}
                    finally:
                        os.lseek(fd, position, os.SEEK_SET)
                found.names.append((process.pid, number, left))
                if (room := room - len(left)) < 0:
                    raise EngineError(
                        f"The sandbox cannot be captured: process {process.pid} is listing folders"
                        f" with more than {MAX_NAMES:,} entries to go"
                    )
    return found


def save(found: Unread, images: Path) -> None:
    if found.events or found.names:
        (images / _FILE).write_bytes(TypeAdapter(Unread).dump_json(found))


def any_in(images: Path) -> bool:
    return (images / _FILE).exists()


def make_up_for(images: Path, first_pid: int, host_pids: Iterable[int], scratch: Path) -> None:
    """Call when the copy is restored and has not yet run."""
    found = TypeAdapter(Unread).validate_json((images / _FILE).read_bytes())
    namespace = os.readlink(f"/proc/{first_pid}/ns/pid")
    on_host = {
        guest_processes.guest_pid(pid): pid
        for pid in host_pids
        if os.readlink(f"/proc/{pid}/ns/pid") == namespace  # CRIU is in the group too
    }
    for pid, number in found.events:
        with _borrowed(on_host[pid], number) as fd:
            _overflow(fd, scratch)
    for pid, number, left in found.names:
        with _borrowed(on_host[pid], number) as fd:
            _seek_to_first(fd, left)


@contextmanager
def _borrowed(host_pid: int, number: int) -> Iterator[int]:
    pidfd = os.pidfd_open(host_pid)
    try:
        fd = linux.take_descriptor(pidfd, number)
    finally:
        os.close(pidfd)
    try:
        yield fd
    finally:
        os.close(fd)


def _is_being_listed(host_pid: int, number: int) -> bool:
    path = f"/proc/{host_pid}/fd/{number}"
    return (
        os.path.isdir(path)
        and not linux.read_text(f"/proc/{host_pid}/fdinfo/{number}").startswith("pos:\t0\n")
        and (status := os.stat(path)).st_nlink > 0
        and status.st_dev == os.stat(f"/proc/{host_pid}/root").st_dev
    )


def _queued(inotify: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(inotify, termios.FIONREAD, bytes(4)))[0])


def _overflow(inotify: int, scratch: Path) -> None:
    """Only a full queue makes that event, so fill it, and read all that came before."""
    if _queued(inotify):
        return  # another process has the same queue, and it is done
    with tempfile.TemporaryFile(dir=scratch) as file:
        fd = file.fileno()
        watch = linux.add_watch(inotify, f"/proc/self/fd/{fd}", _IN_ACCESS | _IN_MODIFY)
        before, size = -1, 0
        while size > before:
            for _ in range(1024):  # they alternate, since equal events would merge
                os.pwrite(fd, b".", 0)
                os.pread(fd, 1, 0)
            before, size = size, _queued(inotify)
        linux.remove_watch(inotify, watch)
    while size > _EVENT_SIZE:
        size -= len(os.read(inotify, size - _EVENT_SIZE))


def _seek_to_first(folder: int, names: set[bytes]) -> None:
    """If the layers have put the entries in another order, some come twice, and none is lost."""
    position = os.lseek(folder, 0, os.SEEK_SET)
    for name, following in linux.folder_entries(folder):
        if name in names:
            break
        position = following
    os.lseek(folder, position, os.SEEK_SET)
