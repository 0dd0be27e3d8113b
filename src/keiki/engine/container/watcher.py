"""Decides when each machine's limits are looked at. A guest that does not run costs nothing."""

import asyncio
import logging
import math
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from keiki.engine.container.cgroups import Cgroup
from keiki.engine.container.cores import Cores, Seat
from keiki.engine.container.pool import RESERVE_BYTES, Pool

_TICK_SECONDS = 0.2
_REST_PER_WORK = 20
# Far less than it takes to fill a megabyte, and what is left over adds up.
_UNEXPLAINED_SECONDS = 0.002
_LOOKS_PER_TURN = 16
_WORKING_SHARE = 0.02
"""Of a core."""
_MEMORY_SECONDS = 0.25
"""A machine's past use of CPU fades with this time constant."""

_log = logging.getLogger(__name__)


class Watched(Protocol):
    seat: Seat | None

    def new_cpu_seconds(self) -> float:
        """Since the last call. The first gives 0."""

    def look(self, ran: bool) -> bool:
        """Returns whether it wants another look even if it does not run."""


@dataclass
class _Load:
    at: float
    share: float = 0
    """Of a core, lately."""
    unseen_seconds: float = 0
    """Of CPU, since the last look at its limits."""

    def rest_until(self, when: float) -> None:
        """Or the first work after a long rest would be spread over all of it, and not show."""
        if when > self.at:
            self.share *= math.exp((self.at - when) / _MEMORY_SECONDS)
            self.at = when

    def add(self, cpu_seconds: float) -> None:
        elapsed = max((now := time.monotonic()) - self.at, 1e-6)
        kept = math.exp(-elapsed / _MEMORY_SECONDS)
        self.share = self.share * kept + (1 - kept) * cpu_seconds / elapsed
        self.at = now
        self.unseen_seconds += cpu_seconds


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
        self._all: dict[Watched, _Load] = {}
        self._overall = _Load(time.monotonic())
        self._core_count = len(os.sched_getaffinity(0))
        self._active: set[Watched] = set()
        self._cpu_seconds = 0.0
        self._unexplained = 0.0
        """CPU time that the active machines did not use, so a resting one may have."""
        self._swept_at = 0.0
        """All work from before then has been measured."""
        self._task: asyncio.Task[None] | None = None

    def add(self, machine: Watched) -> None:
        self._all[machine] = _Load(time.monotonic())
        self._active.add(machine)
        self._task = self._task or asyncio.create_task(self._run())

    def remove(self, machine: Watched) -> None:
        del self._all[machine]
        self._active.discard(machine)
        if self._task and not self._all:
            self._task.cancel()
            self._task = None

    def is_working(self, machine: Watched) -> bool:
        least = _WORKING_SHARE
        if self._overall.share > self._core_count / 2:  # In a crowd, a worker gets less than that.
            least = min(least, self._core_count / (4 * len(self._active) + 1))
        return self._measure(machine).share > least

    def _measure(self, machine: Watched) -> _Load:
        self._unexplained -= (seconds := machine.new_cpu_seconds())
        (load := self._all[machine]).rest_until(self._swept_at)
        load.add(seconds)
        if seconds:
            self._active.add(machine)
        return load

    async def _run(self) -> None:
        worked = 0.0
        while True:
            await asyncio.sleep(max(_TICK_SECONDS, worked * _REST_PER_WORK))
            try:
                began = time.monotonic()
                worked = await self._sweep()
                self._swept_at = began
            except Exception:
                _log.exception("The sandboxes' limits were not checked")

    async def _sweep(self) -> float:
        """Returns the CPU time that it took."""
        before, self._cpu_seconds = self._cpu_seconds, self._top.cpu_seconds()
        self._unexplained += self._cpu_seconds - before
        self._overall.add(self._cpu_seconds - before)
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
            worked += await self._look_at(list(self._all.keys() - recent))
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
            for machine in self._all.keys() & machines[first : first + _LOOKS_PER_TURN]:
                with suppress(FileNotFoundError, ProcessLookupError):  # it is ending
                    load = self._measure(machine)
                    seconds, load.unseen_seconds = load.unseen_seconds, 0
                    if machine.seat:
                        self._ran[machine.seat] = seconds
                    if machine.look(seconds > 0) or seconds:
                        self._active.add(machine)
                    else:
                        self._active.discard(machine)
            worked += time.thread_time() - started
            await asyncio.sleep(0)
        return worked
