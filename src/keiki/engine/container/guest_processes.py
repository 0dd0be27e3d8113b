"""A guest's processes and namespaces, as the host's /proc shows them."""

import os
import re
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from keiki.engine.container import linux
from keiki.engine.container.regions import Region
from keiki.errors import EngineError

# A guest decides how large its dump is, and CRIU runs as root outside the guest's limits.
MAX_MAPPINGS = 500_000
MAX_DESCRIPTORS = 200_000

_GUEST_PID = re.compile(r"^NSpid:.*\t(\d+)$", re.MULTILINE)
_PARENT = re.compile(r"^PPid:\t(\d+)$", re.MULTILINE)
_PRIVATE = re.compile(r"^(\w+)-(\w+) (.).(.)p \w+ \S+ (\d+) *(.*)$", re.MULTILINE)
_ANONYMOUS_NAMES = re.compile(r"|\[heap\]|\[anon:.*")
_SHARED_FILE = re.compile(r"^\S+ ...s \S+ \S+ \S+ +(/.*)$", re.MULTILINE)
_LISTENING = "0A"
_TIME_WAIT = "06"


@dataclass(frozen=True)
class GuestProcess:
    host_pid: int
    host_parent: int
    pid: int
    maps: str

    def anonymous_areas(self) -> Iterator[Region]:
        """The private anonymous mappings that can be read."""
        premap_offset, has_code = 0, False
        for start, end, readable, executable, inode, name in _PRIVATE.findall(self.maps):
            size = int(end, 16) - int(start, 16)
            # For a moment, CRIU puts an instruction of its own into the first code it finds.
            first_code, has_code = executable == "x" and not has_code, has_code or executable == "x"
            anonymous = inode == "0" and _ANONYMOUS_NAMES.fullmatch(name)
            if anonymous and readable == "r" and not first_code:
                yield Region(self.pid, int(start, 16), size, premap_offset)
            premap_offset += size

    def shared_files(self) -> list[str]:
        return _SHARED_FILE.findall(self.maps)


def survey(host_pids: Iterable[int]) -> list[GuestProcess]:
    processes, mappings, descriptors = [], 0, 0
    for host_pid in host_pids:
        try:
            status = linux.read_text(f"/proc/{host_pid}/status")
            maps = linux.read_text(f"/proc/{host_pid}/maps")
            descriptors += len(os.listdir(f"/proc/{host_pid}/fd"))
        except (FileNotFoundError, ProcessLookupError):
            continue
        mappings += maps.count("\n")
        for count, most, what in (
            (mappings, MAX_MAPPINGS, "memory mappings"),
            (descriptors, MAX_DESCRIPTORS, "open descriptors"),
        ):
            if count > most:
                raise EngineError(f"The sandbox has more than the {most:,} {what} a snapshot takes")
        parent, pid = (int(field.findall(status)[0]) for field in (_PARENT, _GUEST_PID))
        processes.append(GuestProcess(host_pid, parent, pid, maps))
    return processes


def anonymous_bytes(host_pid: int) -> int:
    try:
        _, resident, in_files, *_ = linux.read_text(f"/proc/{host_pid}/statm").split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (int(resident) - int(in_files)) * linux.PAGE


def hostname(host_pid: int) -> str:
    with linux.opened(f"/proc/{host_pid}/ns/uts", 0) as fd, linux.entered(fd, linux.CLONE_NEWUTS):
        return socket.gethostname()


def set_hostname(pidfd: int, name: str) -> None:
    with linux.entered(pidfd, linux.CLONE_NEWUTS):
        socket.sethostname(name)


def has_connections(host_pid: int) -> bool:
    """Whether its network namespace has a TCP socket that a packet could change."""
    for table in "tcp", "tcp6":
        try:
            rows = linux.read_text(f"/proc/{host_pid}/net/{table}").splitlines()[1:]
        except FileNotFoundError:
            continue
        if any(row.split()[3] not in (_LISTENING, _TIME_WAIT) for row in rows):
            return True
    return False
