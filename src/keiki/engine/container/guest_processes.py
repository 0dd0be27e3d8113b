"""A guest's processes and namespaces, as the host's /proc shows them."""

import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from keiki.engine.container import linux
from keiki.engine.container.regions import Region
from keiki.errors import EngineError

# A guest decides how large its dump is, and CRIU runs as root outside the guest's limits.
MAX_MAPPINGS = 500_000
MAX_DESCRIPTORS = 200_000

_GUEST_PID = re.compile(r"^NSpid:.*\t(\d+)$", re.MULTILINE)
_PARENT = re.compile(r"^PPid:\t(\d+)$", re.MULTILINE)
_PRIVATE = re.compile(r"^(\w+)-(\w+) (.).(.)p (\w+) (\S+ \d+) *(.*)$", re.MULTILINE)
_ANONYMOUS_NAMES = re.compile(r"|\[heap\]|\[anon:.*")
_SHARED_FILE = re.compile(r"^\S+ ...s \S+ \S+ \S+ +(/.*)$", re.MULTILINE)
_NO_FILE = "00:00 0"
# How much further into memory than into its file a linker's alignment puts a segment.
_MAX_PADDING = 8 << 20
_LISTENING = "0A"
_TIME_WAIT = "06"
_HALF_OPEN = "03"


class _Mapping(NamedTuple):
    region: Region
    readable: bool
    executable: bool
    offset: int
    file: str
    name: str

    def belongs_with(self, head: "_Mapping") -> bool:
        padding = self.region.start - head.region.start - self.offset
        return self.file == head.file and 0 <= padding <= _MAX_PADDING


@dataclass(frozen=True)
class GuestProcess:
    host_pid: int
    host_parent: int
    pid: int
    maps: str

    def anonymous_areas(self) -> Iterator[Region]:
        """The private anonymous mappings that can be read."""
        has_code = False
        for region, readable, executable, _, file, name in self._private_mappings:
            # For a moment, CRIU puts an instruction of its own into the first code it finds.
            first_code, has_code = executable and not has_code, has_code or executable
            anonymous = file == _NO_FILE and _ANONYMOUS_NAMES.fullmatch(name)
            if anonymous and readable and not first_code:
                yield region

    def program_data(self) -> list[Region]:
        """A JVM's classes, and the data that a loader mapped: in one stretch with a file's code."""
        stretches: list[list[_Mapping]] = []
        found, is_java = [], "/libjvm.so" in self.maps
        for mapping in self._private_mappings:
            if is_java and mapping.name.endswith(".jsa"):
                found.append(mapping)
            elif mapping.file != _NO_FILE and mapping.offset == 0:
                stretches.append([mapping])
            elif stretches and mapping.belongs_with(stretches[-1][0]):
                stretches[-1].append(mapping)
        found += (m for stretch in stretches if any(m.executable for m in stretch) for m in stretch)
        return [m.region for m in found if m.readable and not m.executable]

    @cached_property
    def _private_mappings(self) -> list[_Mapping]:
        found = []
        for start, end, read, run, offset, file, name in _PRIVATE.findall(self.maps):
            size = int(end, 16) - int(start, 16)
            region = Region(self.pid, int(start, 16), size)
            found.append(_Mapping(region, read == "r", run == "x", int(offset, 16), file, name))
        return found

    def shared_files(self) -> list[str]:
        return _SHARED_FILE.findall(self.maps)


def guest_pid(host_pid: int) -> int:
    return int(_GUEST_PID.findall(linux.read_text(f"/proc/{host_pid}/status"))[0])


def descriptors(host_pid: int) -> Iterator[tuple[int, str]]:
    """The number of each, and what it links to."""
    for name in os.listdir(f"/proc/{host_pid}/fd"):
        with suppress(OSError):  # closed since, or its path is too long to tell
            yield int(name), os.readlink(f"/proc/{host_pid}/fd/{name}")


@contextmanager
def borrowed(host_pid: int, number: int) -> Iterator[int]:
    """A descriptor for the very file that the process has open, with its position."""
    pidfd = os.pidfd_open(host_pid)
    try:
        fd = linux.take_descriptor(pidfd, number)
    finally:
        os.close(pidfd)
    try:
        yield fd
    finally:
        os.close(fd)


def survey(host_pids: Iterable[int]) -> list[GuestProcess]:
    processes, mappings, opened = [], 0, 0
    for host_pid in host_pids:
        try:
            status = linux.read_text(f"/proc/{host_pid}/status")
            maps = linux.read_text(f"/proc/{host_pid}/maps")
            opened += len(os.listdir(f"/proc/{host_pid}/fd"))
        except (FileNotFoundError, ProcessLookupError):
            continue
        mappings += maps.count("\n")
        for count, most, what in (
            (mappings, MAX_MAPPINGS, "memory mappings"),
            (opened, MAX_DESCRIPTORS, "open descriptors"),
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
    return any(state not in (_LISTENING, _TIME_WAIT) for state, *_ in _tcp_sockets(host_pid))


def has_unowned_connections(host_pid: int) -> bool:
    """Whether one is yet to be accepted, or was closed with data still to send. Dumps drop both."""
    return any(
        state == _HALF_OPEN or (state == _LISTENING and received) or (unsent > 1 and not is_open)
        for state, unsent, received, is_open in _tcp_sockets(host_pid)
    )


def _tcp_sockets(host_pid: int) -> Iterator[tuple[str, int, int, bool]]:
    """The state of each, the lengths of its two queues, and whether a process has it open."""
    for table in "tcp", "tcp6":
        with suppress(FileNotFoundError):
            for row in linux.read_text(f"/proc/{host_pid}/net/{table}").splitlines()[1:]:
                fields = row.split()
                unsent, received = (int(length, 16) for length in fields[4].split(":"))
                yield fields[3], unsent, received, fields[9] != "0"
