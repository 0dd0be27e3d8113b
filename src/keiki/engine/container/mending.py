"""What a dump does not carry: noted while the guest is frozen, and put right in each copy."""

import functools
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter

from keiki.engine.container import file_identity, guest_processes, terminal_queues, unread
from keiki.engine.container.berth import Berth
from keiki.engine.container.guest_processes import GuestProcess
from keiki.errors import EngineError

MAX_NAMES = 2_000_000
_USUAL_NAME = 32  # a longer one counts for several
_FILE = "mending.json"


@dataclass
class Notes:
    """Each starts with a guest pid and a descriptor."""

    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    events: list[tuple[int, int]] = field(default_factory=list)
    """Inotify queues that are not empty."""
    names: list[tuple[int, int, set[bytes]]] = field(default_factory=list)
    """What is left of each folder that is being listed."""
    pipes: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Their user and group. CRIU gives all to root, and then `> /dev/stderr` is refused."""
    identities: list[tuple[int, int, int]] = field(default_factory=list)
    """Where the process keeps that file's device and inode numbers."""
    terminals: list[terminal_queues.Queued] = field(default_factory=list)


def take_notes(berth: Berth, processes: Iterable[GuestProcess]) -> Notes:
    notes, room, pipes, first = Notes(), MAX_NAMES, set(), berth.first_id
    search = file_identity.new_search()
    for process in processes:
        host_pid, files = process.host_pid, {}
        for number, link in guest_processes.descriptors(host_pid):
            if link == "anon_inode:inotify":
                if unread.has_events(host_pid, number):
                    notes.events.append((process.pid, number))
            elif link.startswith("pipe:") and link not in pipes:
                pipes.add(link)
                status = os.stat(f"/proc/{host_pid}/fd/{number}")
                if min(owner := (status.st_uid - first, status.st_gid - first)) >= 0 and any(owner):
                    notes.pipes.append((process.pid, number, *owner))
            elif link.startswith("/") and (found := _status_in_overlay(host_pid, number)):
                if stat.S_ISREG(found.st_mode):
                    files[number] = found
                elif stat.S_ISDIR(found.st_mode) and found.st_nlink:
                    left = unread.names_left(host_pid, number, room + 1)
                    if left is not None:
                        notes.names.append((process.pid, number, left))
                        room -= sum(1 + len(name) // _USUAL_NAME for name in left)
            if room < 0:
                raise EngineError(
                    f"The sandbox cannot be captured: process {process.pid} is listing folders"
                    f" with too much to go: the limit is {MAX_NAMES:,} short names"
                )
        places = file_identity.find(process, files, search)
        notes.identities += ((process.pid, *place) for place in places)
    return notes


def save(notes: Notes, images: Path) -> None:
    if notes != Notes():
        (images / _FILE).write_bytes(_format().dump_json(notes))


def is_needed(images: Path) -> bool:
    return (images / _FILE).exists()


def mend(berth: Berth, first_pid: int, scratch: Path) -> None:
    """Call when the copy is restored and has not yet run."""
    notes = _format().validate_json((berth.origin.images / _FILE).read_bytes())
    namespace, first = os.readlink(f"/proc/{first_pid}/ns/pid"), berth.first_id
    on_host = {
        guest_processes.guest_pid(pid): pid
        for pid in berth.cgroup.pids()
        if _pid_namespace(pid) == namespace  # CRIU is in the group too
    }
    for pid, number in notes.events:
        unread.overflow(on_host[pid], number, scratch)
    unread.seek_to_first((on_host[pid], number, left) for pid, number, left in notes.names)
    for pid, number, user, group in notes.pipes:
        os.chown(f"/proc/{on_host[pid]}/fd/{number}", first + user, first + group)
    for queued in notes.terminals:
        terminal_queues.refill(on_host[queued.pid], queued)
    for pid, number, address in notes.identities:
        file_identity.renew(on_host[pid], number, address)


@functools.cache
def _format() -> TypeAdapter[Notes]:
    return TypeAdapter(Notes)


def _pid_namespace(host_pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{host_pid}/ns/pid")
    except (FileNotFoundError, ProcessLookupError):
        return None


def _status_in_overlay(host_pid: int, number: int) -> os.stat_result | None:
    try:
        status = os.stat(f"/proc/{host_pid}/fd/{number}")
    except OSError:  # such as a file in /proc of a process that has ended
        return None
    return status if status.st_dev == os.stat(f"/proc/{host_pid}/root").st_dev else None
