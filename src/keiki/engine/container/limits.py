"""Holds one machine to the limits that the kernel cannot, and says when any limit acts."""

import asyncio
import logging
import math
import os
import select
import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from keiki.engine.container import address_space, disk_use, linux, meminfo, memory_use
from keiki.engine.container.berth import Berth
from keiki.engine.container.cgroups import MemoryUse
from keiki.engine.container.disk_use import OpenFile
from keiki.engine.container.host import Host
from keiki.engine.container.threads import in_thread
from keiki.engine.interface import Usage
from keiki.errors import EngineError

# A count is trusted for this long, or longer if it was slow, unless growth could have used it up.
_TRUSTED_SECONDS = 5
_TRUSTED_PER_SECOND_SPENT = 100
_LEAST_DISK_GROWTH = 16 << 20
_STILL_WRITING_BYTES = 1 << 20
_STILL_WRITING_SECONDS = 2
_DISK_GRACE_BYTES = 2 << 30
_REPEAT_EVENT_SECONDS = 60
_DYING_MS = 1000

_log = logging.getLogger(__name__)


def require_fit(berth: Berth) -> None:
    """Refuse to capture a frozen guest that holds too much. Call on a worker thread."""
    address_space.require_dumpable(berth.cgroup)
    limit = berth.resources.memory_mib << 20
    if (held := memory_use.held(berth.cgroup, _inherited(berth), limit)) > limit:
        raise EngineError(
            f"The sandbox holds {held >> 20} MiB of memory, and its limit is {limit >> 20} MiB"
        )


def _inherited(berth: Berth) -> int:
    memory = berth.origin.manifest.memory
    return memory.shared_bytes if memory else 0


class _Count:
    """A slow measurement, made by one task at a time."""

    def __init__(self, turns: asyncio.Semaphore, count: Callable[[], Awaitable[None]]) -> None:
        self.outdated = True
        self._turns = turns
        self._count = count
        self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
        self._task: asyncio.Task[None] | None = None

    @property
    def due(self) -> bool:
        return self.outdated and time.monotonic() > self._trusted_until

    @property
    def running(self) -> bool:
        return self._task is not None

    def start(self) -> "asyncio.Task[None]":
        self._task = self._task or asyncio.create_task(self._run())
        return self._task

    async def _run(self) -> None:
        async with self._turns:
            self.outdated, started = False, time.monotonic()
            try:
                await self._count()
            except OSError as error:  # the machine has ended, or changed something under the count
                self.outdated = True
                _log.debug("A count is put off: %s", error)
            finally:
                now, self._task = time.monotonic(), None
                spent = (now - started) * _TRUSTED_PER_SECOND_SPENT
                self._trusted_until = now + max(_TRUSTED_SECONDS, spent)


class Limits:
    def __init__(
        self,
        host: Host,
        berth: Berth,
        agent: int,
        tell: Callable[[str], None],
        end: Callable[[str], None],
    ) -> None:
        self.seat = host.watcher.cores.seat(berth.cgroup, agent, berth.resources.cpus)
        self._host = host
        self._berth = berth
        self._cgroup = berth.cgroup
        self._agent = agent
        self._tell = tell
        self._end = end
        self._cpu_seconds: float | None = None
        self._usage: Usage | None = None
        self._oom_kills = self._cgroup.oom_kills()
        self._oom_times: deque[float] = deque(maxlen=64)
        self._refused_forks = self._cgroup.refused_forks()
        self._told: dict[str, float] = {}

        self._inherited = _inherited(berth)
        self._still_inherited = self._inherited
        """As of the last count. The rest has been rewritten or freed."""
        self._memory_limit = berth.resources.memory_mib << 20
        self._memory = _Count(host.watcher.counting_memory, self._count_memory)
        self._recount_memory_at = self._memory_limit - self._inherited
        """In private bytes."""

        self._disk_limit = berth.resources.disk_mib << 20
        self._disk = _Count(host.watcher.counting_disk, self._count_disk)
        self._disk_bytes: int | None = None
        self._recount_disk_at = host.watcher.written + _LEAST_DISK_GROWTH
        """In bytes written to the pool by anyone."""
        self._quota_is_lowered = berth.adopted and host.quotas is not None  # for all we know
        self._lower: disk_use.Stack | None = None

    def new_cpu_seconds(self) -> float:
        before, self._cpu_seconds = self._cpu_seconds, self._cgroup.cpu_seconds()
        return 0 if before is None else self._cpu_seconds - before

    def look(self, ran: bool) -> bool:
        if ran or self._memory.outdated:
            self._usage = None
            self._disk.outdated = True
            self._report_kernel_limits()
            self._look_at_memory(self._cgroup.memory())
        if self._disk.outdated:
            watcher = self._host.watcher
            pressed = watcher.disk_is_full or (self._disk_bytes or 0) > self._disk_limit
            pressed |= self._quota_is_lowered
            if pressed or self._disk.due or watcher.written > self._recount_disk_at:
                self._disk.start()
        return any(count.outdated or count.running for count in (self._memory, self._disk))

    async def usage(self) -> Usage:
        if self._disk_bytes is None:
            await asyncio.shield(self._disk.start())
        cpu_seconds = self._cgroup.cpu_seconds()
        if not self._usage or self._usage.cpu_seconds != cpu_seconds:
            held = await in_thread(memory_use.at_most, self._cgroup, self._inherited)
            use = self._cgroup.memory()
            self._note_memory(held, use)
            self._usage = Usage(
                cpu_seconds=cpu_seconds,
                memory_bytes=min(held, self._memory_limit),
                cache_bytes=use.cache,
                disk_bytes=0,
                oom_kills=self._cgroup.oom_kills(),
            )
        return replace(self._usage, disk_bytes=self._disk_bytes or 0)

    def oom_kills(self) -> list[float]:
        with suppress(OSError):  # The machine may have ended.
            self._report_kernel_limits()
        return list(self._oom_times)

    def _report_kernel_limits(self) -> None:
        size = self._berth.resources
        before, self._oom_kills = self._oom_kills, self._cgroup.oom_kills()
        if killed := self._oom_kills - before:
            self._oom_times.append(time.time())
            victims = "a process was" if killed == 1 else f"{killed} processes were"
            own = self._cgroup.has_reached(self._memory_limit)
            cause = f"at the limit of {size.memory_mib} MiB" if own else "because the host ran out"
            self._tell(f"Out of memory: {victims} killed {cause}")
        before, self._refused_forks = self._refused_forks, self._cgroup.refused_forks()
        if self._refused_forks > before:
            self._tell_seldom(
                f"Too many processes: a start was refused (the limit is {size.max_processes})"
            )

    def _tell_seldom(self, text: str) -> None:
        if (now := time.monotonic()) > self._told.get(text, -math.inf) + _REPEAT_EVENT_SECONDS:
            self._told[text] = now
            self._tell(text)

    # Memory

    def _look_at_memory(self, use: MemoryUse) -> None:
        self._show_memory(use)
        could_be_over = self._inherited > 0 and use.private + self._inherited > self._memory_limit
        self._memory.outdated = could_be_over
        if could_be_over and (self._memory.due or use.private > self._recount_memory_at):
            self._memory.start()

    def _note_memory(self, held: int, use: MemoryUse) -> None:
        self._still_inherited = min(max(held - use.private, 0), self._inherited)
        self._show_memory(use)

    def _show_memory(self, use: MemoryUse) -> None:
        held = min(use.private + self._still_inherited, self._memory_limit)
        meminfo.update(self._berth.meminfo, self._memory_limit, held, use)

    async def _count_memory(self) -> None:
        private = self._cgroup.memory().private
        held = await in_thread(memory_use.held, self._cgroup, self._inherited, self._memory_limit)
        self._note_memory(held, self._cgroup.memory())
        self._recount_memory_at = private + self._memory_limit - held
        if held > self._memory_limit and (victim := await in_thread(self._kill_largest)):
            self._memory.outdated, self._recount_memory_at = True, -1
            self._tell(
                f"Out of memory: {victim} was killed, with {held >> 20} MiB in use"
                f" and a limit of {self._memory_limit >> 20} MiB"
            )

    def _kill_largest(self) -> str | None:
        others = memory_use.holders(set(self._cgroup.pids()) - {self._agent})
        if not others:
            return None
        self._oom_times.append(time.time())  # First, since its exit may be asked about at once.
        return self._kill(max(others, key=lambda h: h.anonymous).pid)

    # Disk

    async def _count_disk(self) -> None:
        watcher, quotas = self._host.watcher, self._host.quotas
        written, before = watcher.written, self._disk_bytes
        used, files = await in_thread(self._measure_disk)
        self._disk_bytes = used
        self._recount_disk_at = written + max(self._disk_limit - used, _LEAST_DISK_GROWTH)
        excess = max(used - self._disk_limit, 0)
        if at_limit := used > self._disk_limit - _STILL_WRITING_BYTES:
            cause = f"its files take all of its {self._disk_limit >> 20} MiB"
        else:
            cause = "the server's data disk has no room"
        full = excess > 0 or watcher.disk_is_full
        if quotas:
            if full or self._quota_is_lowered:
                self._quota_is_lowered = full
                lower_by = excess if full else None
                await in_thread(quotas.allow, self._berth.folder, self._disk_limit, lower_by)
            if full or at_limit:
                self._tell_seldom(f"Disk full: writes fail, since {cause}")
        elif excess > _DISK_GRACE_BYTES or (excess and watcher.disk_is_full):
            self._end(f"its files took {used >> 20} MiB of a {self._disk_limit >> 20} MiB disk")
        elif full:
            growing = before is None or used > before + _STILL_WRITING_BYTES
            if growing and (victim := await in_thread(self._kill_writer, files)):
                self._tell(f"Disk full: {victim} was killed as it wrote, since {cause}")
            elif excess:
                self._tell_seldom(f"Disk full: {cause}")

    def _measure_disk(self) -> tuple[int, list[OpenFile]]:
        layers = map(self._host.layers.files, self._berth.origin.manifest.layers)
        self._lower = self._lower or disk_use.stack_of(tuple(layers))
        visible = disk_use.visible_bytes(self._berth.upper.files, self._lower)
        device = os.stat(f"/proc/{self._agent}/root").st_dev
        deleted, files = disk_use.open_files(memory_use.holders(self._cgroup.pids()), device)
        return visible + deleted, files

    def _kill_writer(self, files: list[OpenFile]) -> str | None:
        files = [f for f in files if f.pid != self._agent]
        files = [f for f in files if f.idle_seconds < _STILL_WRITING_SECONDS]
        return self._kill(max(files, key=lambda f: (f.size, f.pid)).pid) if files else None

    def _kill(self, pid: int) -> str | None:
        """Returns what to call the process, once it is gone or has had time to go."""
        with suppress(ProcessLookupError, FileNotFoundError):
            pidfd = os.pidfd_open(pid)
            try:
                name = linux.read_text(f"/proc/{pid}/comm").removesuffix("\n")
                if pid in self._cgroup.pids():  # else its number has gone to a stranger
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    (ending := select.poll()).register(pidfd, select.POLLIN)
                    ending.poll(_DYING_MS)
                    return repr(name)
            finally:
                os.close(pidfd)
        return None
