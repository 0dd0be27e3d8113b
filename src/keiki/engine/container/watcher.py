"""Decides when each machine's limits are looked at. A guest that does not run costs nothing."""

import asyncio
import logging
import shutil
import time
from contextlib import suppress
from typing import Protocol

from keiki.engine.container.cgroups import Cgroup
from keiki.engine.container.cores import Cores, Seat
from keiki.engine.container.pool import RESERVE_BYTES, Pool

_TICK_SECONDS = 0.2
_REST_PER_WORK = 20
# Far less than it takes to fill a megabyte, and what is left over adds up.
_UNEXPLAINED_SECONDS = 0.002
_LOOKS_PER_TURN = 16

_log = logging.getLogger(__name__)


class Watched(Protocol):
    seat: Seat | None

    def new_cpu_seconds(self) -> float:
        """Since the last call. The first gives 0."""

    def look(self, ran: bool) -> bool:
        """Returns whether it wants another look even if it does not run."""


class Watcher:
    """Belongs to the event loop, and runs while there is a machine."""

    def __init__(self, top: Cgroup, pool: Pool) -> None:
        self.written = 0
        """The sum of all growth of the pool that was seen."""
        self.disk_is_full = False
        self.counting_memory = asyncio.Semaphore(1)
        self.counting_disk = asyncio.Semaphore(2)
        self.cores = Cores()
        self._top = top
        self._ran: dict[Seat, float] = {}
        self._pool = pool
        self._pool_used = shutil.disk_usage(pool.path).used
        self._all: set[Watched] = set()
        self._active: set[Watched] = set()
        self._cpu_seconds = 0.0
        self._unexplained = 0.0
        """CPU time that the active machines did not use, so a resting one may have."""
        self._task: asyncio.Task[None] | None = None

    def add(self, machine: Watched) -> None:
        self._all.add(machine)
        self._active.add(machine)
        self._task = self._task or asyncio.create_task(self._run())

    def remove(self, machine: Watched) -> None:
        self._all.remove(machine)
        self._active.discard(machine)
        if self._task and not self._all:
            self._task.cancel()
            self._task = None

    async def _run(self) -> None:
        worked = 0.0
        while True:
            await asyncio.sleep(max(_TICK_SECONDS, worked * _REST_PER_WORK))
            try:
                worked = await self._sweep()
            except Exception:
                _log.exception("The sandboxes' limits were not checked")

    async def _sweep(self) -> float:
        """Returns the CPU time that it took."""
        before, self._cpu_seconds = self._cpu_seconds, self._top.cpu_seconds()
        self._unexplained += self._cpu_seconds - before
        if not self._active and self._unexplained < _UNEXPLAINED_SECONDS:
            self.cores.balance({})
            return 0
        used = shutil.disk_usage(self._pool.path).used
        self.written += max(0, used - self._pool_used)
        self._pool_used = used
        # Half, so that new sandboxes and snapshots are refused well before a guest is hurt.
        self.disk_is_full = self._pool.free_bytes() < RESERVE_BYTES // 2
        recent = list(self._active)
        worked = await self._look_at(recent)
        if self._unexplained >= _UNEXPLAINED_SECONDS:
            worked += await self._look_at(list(self._all.difference(recent)))
            self._unexplained = 0
        self._unexplained = max(self._unexplained, -_UNEXPLAINED_SECONDS)
        started = time.thread_time()
        self.cores.balance(self._ran)
        self._ran.clear()
        return worked + time.thread_time() - started

    async def _look_at(self, machines: list[Watched]) -> float:
        worked = 0.0
        for first in range(0, len(machines), _LOOKS_PER_TURN):
            started = time.thread_time()
            for machine in self._all.intersection(machines[first : first + _LOOKS_PER_TURN]):
                with suppress(FileNotFoundError, ProcessLookupError):  # it is ending
                    self._unexplained -= (seconds := machine.new_cpu_seconds())
                    if machine.seat:
                        self._ran[machine.seat] = seconds
                    if machine.look(seconds > 0) or seconds:
                        self._active.add(machine)
                    else:
                        self._active.discard(machine)
            worked += time.thread_time() - started
            await asyncio.sleep(0)
        return worked
