"""A running guest."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property

from keiki.engine.container import guest_network, guest_processes, linux, memory_use, survivors
from keiki.engine.container.berth import Berth
from keiki.engine.container.capture import Capture
from keiki.engine.container.checkpoint import ContainerCheckpoint
from keiki.engine.container.host import Host
from keiki.engine.container.limits import Limits
from keiki.engine.container.manifest import Manifest
from keiki.engine.container.survivors import Trace
from keiki.engine.container.threads import to_completion
from keiki.engine.interface import Usage, Wiring
from keiki.errors import EngineError
from keiki.guest.protocol import ADDRESS

_LINGER_SECONDS = 30


class ContainerMachine:
    def __init__(
        self, host: Host, living: set[ContainerCheckpoint], berth: Berth, pid: int, pidfd: int
    ) -> None:
        self.on_event: Callable[[str], None] = lambda _: None
        self.berth = berth
        self.pid = pid
        self._host = host
        self._living = living
        self._pidfd = pidfd
        memory = berth.origin.manifest.memory
        self.runtime = memory.runtime if memory else host.runtime.digest
        self.left = False
        self._last_capture: ContainerCheckpoint | None = None
        self._lingering: tuple[ContainerCheckpoint, asyncio.TimerHandle] | None = None
        self._capturing = asyncio.Lock()
        self._cause: str | None = None
        self._hold: object = None
        self._ended = asyncio.Event()
        self._limits = Limits(host, berth, pid, lambda text: self.on_event(text), self.end)
        host.watcher.add(self._limits)
        asyncio.get_running_loop().add_reader(pidfd, self._note_end)
        self.cleared = asyncio.create_task(self._clear_when_ended())
        """Done once the machine has ended and the host has everything back."""

    @cached_property
    def trace(self) -> str:
        berth, origin = self.berth, self.berth.origin
        memory = origin.manifest.memory and replace(origin.manifest.memory, regions=())
        return Trace(
            name=berth.name,
            boot_id=linux.boot_id(),
            pid=self.pid,
            first_id=berth.first_id,
            resources=berth.resources,
            runtime=self.runtime,
            origin=origin.id,
            origin_manifest=Manifest(origin.manifest.layers, memory),
        ).encode()

    def leave(self) -> None:
        self.left = True

    async def let_go(self) -> None:
        """Stop watching a machine that runs on."""
        async with self._capturing:
            if not (self._ended.is_set() or self._cause):
                asyncio.get_running_loop().remove_reader(self._pidfd)
                os.close(self._pidfd)
                self._host.watcher.remove(self._limits)
                self.cleared.cancel()
                self._linger(None)
                self.berth.write_tracker.close()

    async def rewire(self, wiring: Wiring) -> None:
        self._running()
        with linux.opened(f"/proc/{self.pid}/ns/net", os.O_RDONLY) as namespace:
            await wiring(namespace)

    def connect_agent(self) -> socket.socket:
        connection = self.open_socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            connection.connect(ADDRESS)
        except OSError:
            connection.close()
            raise
        return connection

    def open_socket(self, family: socket.AddressFamily, kind: socket.SocketKind) -> socket.socket:
        return guest_network.open_socket(self._running(), family, kind)

    def set_hostname(self, name: str) -> None:
        with suppress(ProcessLookupError):
            guest_processes.set_hostname(self._running(), name)

    async def capture(
        self, *, memory: bool = True, stop: bool = False, keep_locks_on: Collection[str] = ()
    ) -> ContainerCheckpoint:
        work = self._capture(memory, stop, keep_locks_on)
        return await to_completion(work, ContainerCheckpoint.release)

    async def usage(self) -> Usage:
        self._running()
        return await self._limits.usage()

    def oom_kills(self) -> list[float]:
        return self._limits.oom_kills()

    def private_bytes(self) -> int:
        self._running()
        return self.berth.cgroup.memory().private + self.berth.origin.bytes_of_sole_user

    def bytes_to_resume(self) -> int:
        self._running()
        return memory_use.at_most(self.berth.cgroup, self.berth.origin.bytes_of_sole_user)

    def is_working(self) -> bool:
        self._running()
        return self._host.watcher.is_working(self._limits)

    def hold(self) -> Callable[[], None]:
        if not self._cause:
            self.berth.cgroup.start_freezing()
        hold = self._hold = object()

        def undo() -> None:
            if self._hold is hold:
                self.release()

        return undo

    def release(self) -> bool:
        hold, self._hold = self._hold, None
        if hold:
            self.berth.cgroup.thaw()
        return hold is not None

    async def kill(self) -> None:
        self.end("it was killed")
        await self._ended.wait()

    def end(self, cause: str) -> None:
        if not self._ended.is_set():
            self._cause = self._cause or cause
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            self.release()  # on v1 a frozen process cannot die

    async def wait(self) -> str:
        await self._ended.wait()
        assert self._cause
        return self._cause

    def _running(self) -> int:
        if self._ended.is_set():
            raise ProcessLookupError(errno.ESRCH, "The sandbox has ended")
        return self._pidfd

    async def _capture(
        self, memory: bool, stop: bool, keep_locks_on: Collection[str]
    ) -> ContainerCheckpoint:
        async def stop_now() -> None:
            self._limits.oom_kills()  # A last look, or a recent kill would never be told.
            self.end("it was paused")

        async with self._capturing, self._marked_capturing():
            if self._cause:
                raise EngineError(f"The sandbox has ended: {self._cause}")
            capture = Capture(
                self._host,
                self._living,
                self.berth,
                self.pid,
                self.runtime,
                stop_now if stop else None,
                held=self._hold is not None,
                keep_locks_on=keep_locks_on,
            )
            if memory:
                origin = self.berth.origin
                # Siblings whose origin went with an earlier daemon wait for the first's checkpoint.
                first = origin.is_lost and not self._base()
                async with origin.finding_stand_in if first else nullcontext():
                    base = self._base()
                    with base.used() if base else nullcontext():
                        result = await capture.with_memory(base, lambda: not self._cause)
                    if first and not base:
                        origin.stand_in = result
                self._last_capture = result
                self._linger(result if self.berth.write_tracker.active and not stop else None)
            else:
                result = await capture.of_files()
        if stop:
            await self._ended.wait()
        return result

    @asynccontextmanager
    async def _marked_capturing(self) -> AsyncIterator[None]:
        mark = self.berth.folder / survivors.CAPTURING
        with suppress(OSError):  # on a full disk, the capture gives the error
            mark.touch()
        try:
            yield
        finally:
            mark.unlink(missing_ok=True)

    def _linger(self, capture: ContainerCheckpoint | None) -> None:
        """Keep a large machine's last capture for a while, since the next one is a change to it."""
        if self._lingering:
            self._lingering[0].end_use()
            self._lingering[1].cancel()
        self._lingering = None
        if capture:
            capture.use()
            timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._linger, None)
            self._lingering = capture, timer

    def _base(self) -> ContainerCheckpoint | None:
        """The checkpoint whose memory is most like this machine's now."""
        for known in self._last_capture, self.berth.origin, self.berth.origin.stand_in:
            if known and known.exists and known.regions and (known.stored or known.is_loaded):
                return known
        return None

    def _note_end(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        self._host.watcher.remove(self._limits)
        if not self._cause:
            killed = self.berth.cgroup.oom_kills()
            self._cause = "it ran out of memory" if killed else "its agent exited"
        self._ended.set()

    async def _clear_when_ended(self) -> None:
        await self._ended.wait()
        async with self._capturing:
            self._linger(None)
            await self.berth.clear()
