"""Learns which pages a machine's large processes have not written since their last capture.

The kernel keeps the record, through userfaultfd's asynchronous write protection (Linux 6.7). The
first write to a protected page costs the guest one minor fault. Anything unknown counts as written,
so a kernel or a process that cannot be tracked loses only speed.
"""

import errno
import fcntl
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np

from keiki.engine.container.frames import Mask, pagemap_of
from keiki.engine.container.linux import PAGE

_INJECTOR = Path(__file__).with_name("injector.py")
_MAX_TRACKED = 32

_HANDSHAKE, _REGISTER, _SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_API, _ASYNC_PROTECTION, _PROTECT_MODE = 0xAA, 1 << 15, 2
_TRACKED, _WRITTEN, _PRESENT = 1, 2, 8
_PROTECT_MATCHES = 1
_SCAN_ARGUMENTS = struct.Struct("12Q")
_RUNS_PER_SCAN = 4096


class WriteTracker:
    """Call its methods on a worker thread, one at a time."""

    def __init__(self) -> None:
        self.since: object = None
        """What holds the content of every page that is unwritten. None while nothing does."""
        self._trackers: dict[int, int] = {}

    def tracks(self, host_pid: int) -> bool:
        return host_pid in self._trackers

    @property
    def active(self) -> bool:
        return bool(self._trackers)

    def enlist(self, members: str, host_pids: Collection[int]) -> None:
        """Track these processes of the cgroup whose list is the file `members`, and no others."""
        for pid in self._trackers.keys() - set(host_pids):
            os.close(self._trackers.pop(pid))
        new = [pid for pid in host_pids if pid not in self._trackers]
        if not (new := new[: _MAX_TRACKED - len(self._trackers)]):
            return
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                subprocess.run(
                    [sys.executable, "-I", "-S", _INJECTOR, members, *map(str, new)],
                    stdin=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            while (message := socket.recv_fds(ours, 16, 1))[1]:
                self._shake_hands(int(message[0]), message[1][0])

    def unwritten(self, host_pid: int, start: int, size: int) -> Mask:
        return _scan(host_pid, start, size, 0, inverted=_WRITTEN)

    def register(self, host_pid: int, start: int, size: int) -> bool:
        """Whether a mapping can be protected. Freeze the guest, or this may split one."""
        if not self.tracks(host_pid):
            return False
        request = bytearray(struct.pack("4Q", start, size, _PROTECT_MODE, 0))
        try:
            fcntl.ioctl(self._trackers[host_pid], _REGISTER, request)
        except OSError as error:
            if error.errno == errno.ENOMEM:  # the process has run another program since
                os.close(self._trackers.pop(host_pid))
            return False
        return True

    def protect(self, host_pid: int, start: int, size: int) -> Mask:
        """Count writes from now on. Returns the pages that were written, and now count as not."""
        self.since = None
        return _scan(host_pid, start, size, _PROTECT_MATCHES, inverted=0)

    def close(self) -> None:
        while self._trackers:
            os.close(self._trackers.popitem()[1])

    def _shake_hands(self, host_pid: int, fd: int) -> None:
        try:
            os.set_inheritable(fd, False)
            fcntl.ioctl(fd, _HANDSHAKE, bytearray(struct.pack("3Q", _API, _ASYNC_PROTECTION, 0)))
            self._trackers[host_pid] = fd
        except OSError:
            os.close(fd)


def _scan(host_pid: int, start: int, size: int, flags: int, *, inverted: int) -> Mask:
    """The tracked, present pages that are written, or are not."""
    edges, at, end = np.zeros(size // PAGE + 1, np.int8), start, start + size
    wanted = _TRACKED | _PRESENT | _WRITTEN
    with pagemap_of(host_pid) as pagemap:
        while at < end:
            runs = np.empty((_RUNS_PER_SCAN, 3), np.uint64)
            head = _SCAN_ARGUMENTS.size, flags, at, end, 0, runs.ctypes.data, len(runs), 0
            arguments = bytearray(_SCAN_ARGUMENTS.pack(*head, inverted, wanted, 0, _WRITTEN))
            pages = (runs[: fcntl.ioctl(pagemap, _SCAN, arguments), :2] - np.uint64(start)) // PAGE
            edges[pages[:, 0]] += 1
            edges[pages[:, 1]] -= 1
            at = _SCAN_ARGUMENTS.unpack(arguments)[4]
    return np.cumsum(edges[:-1], dtype=np.int8).astype(np.bool_)
