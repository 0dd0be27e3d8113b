"""Frees memory by parking sandboxes, and keeps the busy ones still while that takes."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from keiki.core import metrics
from keiki.core.admission import START_BYTES, no_memory
from keiki.core.instance import Instance
from keiki.core.memory_gauge import MemoryGauge
from keiki.core.states import State
from keiki.core.supervisor import Supervisor
from keiki.engine.interface import Machine
from keiki.errors import KeikiError

logger = logging.getLogger(__name__)

_IDLE_AFTER_SECONDS = 1
_RETRY_SECONDS = 30
_CHOSEN_AT_ONCE = 8
# How long the held wait for a sandbox that is waking or being captured, and so cannot be parked.
_PATIENCE_SECONDS, _PATIENT_LOOK_SECONDS = 10, 0.05

Park = Callable[[Instance, bool], Awaitable[None]]
"""Takes whether it is to wake by itself."""


@dataclass(frozen=True)
class _Candidate:
    instance: Instance
    private_bytes: int
    working: bool
    in_use: bool
    """By a client, whom a pause would keep waiting."""

    @property
    def idle(self) -> bool:
        return not (self.working or self.in_use)

    @property
    def merit(self) -> int:
        return self.private_bytes * (4 if self.idle else 1 if self.in_use else 2)


@dataclass(frozen=True)
class _Hold:
    release: Callable[[], None]
    was_working: bool


class Shortage:
    def __init__(self, supervisor: Supervisor, gauge: MemoryGauge, park: Park) -> None:
        self.critical = asyncio.Event()
        """Set while sandboxes are held."""
        self._supervisor = supervisor
        self._gauge = gauge
        self._park = park
        self._turn = asyncio.Lock()
        self._holds: dict[Machine, _Hold] = {}
        self._failed_at: WeakKeyDictionary[Instance, float] = WeakKeyDictionary()

    def hold(self) -> None:
        """A pause is slower than a guest fills memory. If holding the busy fails, all are held."""
        for instance in self._supervisor.instances.values():
            if machine := _holdable(instance):
                with suppress(OSError):  # It has just ended.
                    working = self._is_working(machine)
                    # There is no record yet of what a new machine does.
                    if working or self.critical.is_set() or instance.state is not State.RUNNING:
                        self._holds[machine] = _Hold(machine.hold(), working)
        self._gauge.forget()
        self.critical.set()

    def release(self) -> None:
        while self._holds:
            self._holds.popitem()[1].release()
        self.critical.clear()

    async def relieve(self) -> None:
        """Get the reserve back, as far as what may be parked allows."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while not self._gauge.has_room(0):
                if self._gauge.read().critical and not self.critical.is_set():
                    self.hold()  # For a budget, which the engine does not watch.
                if (
                    await self._refuse_largest(builds=False)
                    or await self.park_some(0, busy_too=self.critical.is_set())
                    or await self._refuse_largest(builds=True)
                ):
                    deadline = time.monotonic() + _PATIENCE_SECONDS
                elif self.critical.is_set() and self._in_flux() and time.monotonic() < deadline:
                    await asyncio.sleep(_PATIENT_LOOK_SECONDS)
                else:
                    break
        finally:
            self.release()

    async def park_some(self, needed: int, *, busy_too: bool = False) -> bool:
        """Those with the most private memory, towards `needed` to spare. False if none may be."""
        async with self._turn:
            await asyncio.sleep(0)  # Callers loop on this.
            candidates = [c for c in await self._survey() if busy_too or c.idle]
            for each in sorted(candidates, key=lambda c: -c.merit)[:_CHOSEN_AT_ONCE]:
                if self._gauge.has_room(needed) or (self.critical.is_set() and not busy_too):
                    break
                if self._may_park(each.instance) and (busy_too or not _in_use(each.instance)):
                    await self._try_to_park(each)
            return bool(candidates)

    async def most_room(self) -> tuple[int, int]:
        """What would be spare at best with every idle sandbox parked, and with every one."""
        awake = await self._survey()
        most = self._gauge.read().spare + self._gauge.used() + len(awake) * START_BYTES
        return most - sum(c.private_bytes + START_BYTES for c in awake if not c.idle), most

    def may_try(self, instance: Instance) -> bool:
        return time.monotonic() > self._failed_at.get(instance, -math.inf) + _RETRY_SECONDS

    def note_failure(self, instance: Instance, what: str, error: Exception) -> None:
        self._failed_at[instance] = time.monotonic()
        logger.warning("Sandbox %s could not be %s: %s", instance.sandbox.id, what, error)

    async def _refuse_largest(self, *, builds: bool) -> bool:
        """Once memory is critical, end a sandbox that nobody has been given yet."""
        sizes = {}
        for instance in self._supervisor.instances.values() if self.critical.is_set() else ():
            starting = instance.state is State.STARTING and instance.is_build == builds
            if starting and (machine := _holdable(instance)):
                with suppress(OSError):  # It has just ended.
                    sizes[instance] = machine.private_bytes()
        if not sizes:
            return False
        largest = max(sizes, key=lambda instance: sizes[instance])
        largest.refusal = no_memory()
        await asyncio.wait([self._supervisor.end(largest, "undelivered", "memory ran short")])
        self._gauge.forget()
        return True

    async def _survey(self) -> list[_Candidate]:
        found = []
        for number, instance in enumerate(list(self._supervisor.visible())):
            if instance.guest and self._may_park(instance):
                with suppress(OSError):  # It has just ended.
                    size = (machine := instance.guest[0]).private_bytes()
                    found.append(
                        _Candidate(instance, size, self._is_working(machine), _in_use(instance))
                    )
            if number % 64 == 63:
                await asyncio.sleep(0)
        return found

    async def _try_to_park(self, candidate: _Candidate) -> None:
        instance = candidate.instance
        try:
            await self._park(instance, not candidate.idle)
        except (KeikiError, OSError) as error:
            self.note_failure(instance, "parked", error)
        else:
            metrics.PARKED.inc()
            mib = candidate.private_bytes >> 20
            logger.info("Sandbox %s was parked, to free %d MiB", instance.sandbox.id, mib)

    def _may_park(self, instance: Instance) -> bool:
        running = instance.state is State.RUNNING and not instance.lock.locked()
        return running and self.may_try(instance)

    def _is_working(self, machine: Machine) -> bool:
        hold = self._holds.get(machine)
        return bool(hold and hold.was_working) or machine.is_working()

    def _in_flux(self) -> bool:
        return any(
            instance.state not in (State.RUNNING, State.PAUSED) or instance.lock.locked()
            for instance in self._supervisor.instances.values()
        )


def _holdable(instance: Instance) -> Machine | None:
    if instance.gone:
        return None
    # Whoever else has the lock is waiting for the guest's agent, or has stopped it already.
    free = instance.state in (State.STARTING, State.RUNNING) and not instance.lock.locked()
    return instance.arriving or (instance.guest[0] if instance.guest and free else None)


def _in_use(instance: Instance) -> bool:
    return time.monotonic() < instance.used_at + _IDLE_AFTER_SECONDS or instance.has_clients
