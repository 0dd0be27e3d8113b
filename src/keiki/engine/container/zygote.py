"""The daemon's end of zygote.c: a `criu` process that holds memory and forks on request."""

import asyncio
import mmap
import os
import socket
import struct
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from keiki.engine.container import linux
from keiki.errors import EngineError

ARENA_SIZE = 16 << 40
MAX_SKIPS = 4095
TASK = struct.Struct("5I")

_CHECK_SECONDS = 0.2
_REQUEST = struct.Struct("4Q")
_LEDGER = struct.Struct("4Q")
_SKIP = struct.Struct("3Q")
_LEDGER_SIZE = _LEDGER.size + _SKIP.size * (MAX_SKIPS + 1)


class _Request(IntEnum):
    DERIVE = 0
    DUMP = 1
    RESTORE = 2


@dataclass(frozen=True)
class Surroundings:
    """What a restore enters before CRIU starts."""

    mount_namespace: int
    cgroup_files: Sequence[int]
    owner: int


class Worker:
    """One forked `criu swrk`, and the memory that it shares with the daemon."""

    def __init__(self, channel: socket.socket, ledger: mmap.mmap) -> None:
        self.channel = channel
        self._ledger = ledger

    @property
    def pid(self) -> int:
        return int(_LEDGER.unpack_from(self._ledger)[0])

    @property
    def regions_placed(self) -> tuple[int, int]:
        """How many regions a restore moved, and how many it had to copy."""
        _, moved, copied, _ = _LEDGER.unpack_from(self._ledger)
        return moved, copied

    def skip(self, areas: Sequence[tuple[int, int, int]]) -> None:
        """Leave the pages of these (host pid, start, end) areas out of a dump."""
        table = b"".join(_SKIP.pack(*area) for area in areas)
        self._ledger[_LEDGER.size : _LEDGER.size + len(table)] = table
        _LEDGER.pack_into(self._ledger, 0, self.pid, 0, 0, len(areas))

    async def receive(self) -> bytes:
        """Empty if CRIU has died, even though the children that it left hold its socket open."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self.pid and _has_ended(self.pid):
                self.channel.shutdown(socket.SHUT_RD)
            timer = loop.call_later(_CHECK_SECONDS, check)

        timer = loop.call_later(_CHECK_SECONDS, check)
        try:
            return await loop.sock_recv(self.channel, 65536)
        finally:
            timer.cancel()

    def close(self) -> None:
        self.channel.close()
        self._ledger.close()


class Zygote:
    """Exits when closed, or when the daemon does. Its pages live on in the machines it made."""

    def __init__(self, control: socket.socket, pid: int, arena: int) -> None:
        self._control = control
        self.pid = pid
        self.arena = arena

    @classmethod
    def spawn(
        cls, program: str, library: str, stand_ins: str
    ) -> tuple[Self, subprocess.Popen[bytes]]:
        """The empty zygote that all others descend from, and that reaps every machine."""
        ours, theirs = _socket_pair()
        with theirs:
            process = subprocess.Popen(
                [program, "swrk", "3"],
                env={"LD_PRELOAD": library, "KEIKI_ZYGOTE": "1", "LD_LIBRARY_PATH": stand_ins},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        return cls(ours, process.pid, ARENA_SIZE), process

    @property
    def child_arena(self) -> int:
        return 3 * ARENA_SIZE - self.arena

    @property
    def alive(self) -> bool:
        try:
            return self._control.recv(1, socket.MSG_PEEK) != b""
        except BlockingIOError:
            return True
        except OSError:
            return False

    async def derive(self, plan: bytes, pages: int | None = None) -> "Zygote":
        """A fork of this zygote that has carried out `plan`."""
        ours, theirs = _socket_pair()
        try:
            with theirs, open(os.memfd_create("plan"), "wb") as file:
                file.write(plan)
                file.flush()
                fds = [theirs.fileno(), file.fileno(), *([] if pages is None else [pages])]
                self._send(_REQUEST.pack(_Request.DERIVE, 0, 0, 0), fds)
            reply = await asyncio.get_running_loop().sock_recv(ours, 8)
            pid = int.from_bytes(reply, "little", signed=True)
            if pid <= 0:
                cause = os.strerror(-pid) if pid else "its zygote died"
                raise EngineError(f"Could not load the sandbox's memory: {cause}")
        except BaseException:
            ours.close()
            raise
        return Zygote(ours, pid, self.child_arena)

    def fork_dump(self, owner: int, uts: int, *, plain: bool, locks_network: bool) -> Worker:
        """It joins the guest's UTS namespace, which CRIU then spends no process on, either way."""
        return self._fork(_REQUEST.pack(_Request.DUMP, plain, owner, locks_network), [uts])

    def fork_restore(
        self, into: Surroundings, tasks: bytes, *, plain: bool, locks_network: bool
    ) -> Worker:
        """With `plain`, the worker is an ordinary `criu`, without this library."""
        request = _REQUEST.pack(_Request.RESTORE, plain, into.owner, locks_network)
        return self._fork(request, [into.mount_namespace, *into.cgroup_files], tasks)

    def close(self) -> None:
        self._control.close()

    def _fork(self, request: bytes, fds: Sequence[int], tasks: bytes = b"") -> Worker:
        ours, theirs = _socket_pair()
        with theirs, open(os.memfd_create("ledger"), "wb", buffering=0) as file:
            file.truncate(_LEDGER_SIZE)
            if (rows := len(tasks) // TASK.size) <= MAX_SKIPS:
                file.write(_LEDGER.pack(0, 0, 0, rows) + tasks)
            worker = Worker(ours, mmap.mmap(file.fileno(), _LEDGER_SIZE))
            try:
                self._send(request, [theirs.fileno(), file.fileno(), *fds])
            except BaseException:
                worker.close()
                raise
        return worker

    def _send(self, request: bytes, fds: Sequence[int]) -> None:
        # The engine's parallelism is far below the socket's queue, so this never has to wait.
        try:
            socket.send_fds(self._control, [request], fds)
        except OSError as error:
            raise EngineError(f"A zygote does not answer: {error.strerror}") from error


def _has_ended(pid: int) -> bool:
    try:
        return linux.read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()[0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs
