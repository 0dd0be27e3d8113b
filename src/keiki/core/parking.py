"""Pauses that the server makes for its own reasons: a lack of memory, or a planned reboot.

A parked sandbox is paused, but its owner did not ask for that. So it keeps its expiry, and any use
wakes it.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from keiki.core import metrics
from keiki.core.admission import START_BYTES
from keiki.core.instance import Instance
from keiki.core.journal import Journal
from keiki.core.memory_gauge import MemoryGauge
from keiki.core.policy import Team
from keiki.core.states import State
from keiki.core.supervisor import Supervisor
from keiki.engine.interface import Footprint, NoHeadroomError
from keiki.errors import EngineError, KeikiError

logger = logging.getLogger(__name__)

_FASTEST_GROWTH = 4 << 30
"""Bytes a second, which sets how soon the next look must come."""
_LOOK_SECONDS = 0.05, 0.5
_SURVEY_SECONDS = 0.1
_FORESIGHT_SECONDS = 0.3
"""About how long guests go on growing before they can be held still."""
_CALM_GROWTH = 16 << 20
_IDLE_CPU = 0.02
_IDLE_AFTER_SECONDS = 1
_RETRY_SECONDS = 30
_PARKED_AT_ONCE = 4
_CHOSEN_AT_ONCE = 8


@dataclass(frozen=True)
class _Candidate:
    instance: Instance
    private_bytes: int
    growth: float
    working: bool
    in_use: bool
    """By a client, whom a pause would cut off."""

    @property
    def idle(self) -> bool:
        return not (self.working or self.in_use)

    @property
    def merit(self) -> int:
        return self.private_bytes * (4 if self.idle else 1 if self.in_use else 2)


class Parking:
    def __init__(
        self,
        supervisor: Supervisor,
        gauge: MemoryGauge,
        journal: Journal,
        team_of: Callable[[str], Team],
    ) -> None:
        self._supervisor = supervisor
        self._gauge = gauge
        self._journal = journal
        self._team_of = team_of
        self._turn = asyncio.Lock()
        self._failed_at: WeakKeyDictionary[Instance, float] = WeakKeyDictionary()
        self._stopping = False

    async def keep_watch(self) -> None:
        shortest, longest = _LOOK_SECONDS
        while True:
            before = self._gauge.read().spare
            await asyncio.sleep(wait := min(max(before / _FASTEST_GROWTH, shortest), longest))
            growth = max(before - self._gauge.read().spare, 0) / wait
            try:
                if not self._gauge.has_room(0, int(growth * _FORESIGHT_SECONDS)):
                    await self._park_some(0)
                elif growth < _CALM_GROWTH:
                    await self._wake_waiting()
            except Exception:
                logger.exception("The memory watch failed")

    async def wake(self, instance: Instance, team: Team) -> None:
        """Parks idle sandboxes to make room. Raises CapacityError if there are too few."""
        needed = instance.sandbox.parked_bytes + START_BYTES
        while not self._gauge.has_room(needed) and await self._park_some(needed):
            pass
        while instance.state is State.PAUSED and instance.sandbox.parked:
            try:
                await asyncio.shield(self._supervisor.resume(instance, team, None))
                return
            except NoHeadroomError as error:  # Pages that it shared may have to be loaded too.
                if not await self._park_some(self._gauge.read().spare + error.lacking_bytes):
                    raise

    async def close(self) -> None:
        if self._supervisor.on_stop == "pause":
            try:
                await self.park_all()
            except EngineError as error:
                logger.warning("%s", error)
        running = sum(i.state is State.RUNNING for i in self._supervisor.visible())
        if running and self._supervisor.on_stop != "kill":
            logger.info("Sandboxes left running: %d. To end them, run: keiki stop --kill", running)

    async def park_all(self) -> None:
        self._stopping = True
        slots, failures = asyncio.Semaphore(_PARKED_AT_ONCE), {}

        async def park(instance: Instance) -> None:
            async with slots:
                try:
                    await instance.settle()
                    if instance.guest and instance.state is State.RUNNING:
                        size = instance.guest[0].footprint().private_bytes
                        await self._park(instance, size, "the server stopped", working=False)
                except (KeikiError, OSError) as error:
                    if not instance.gone:
                        failures[instance.sandbox.id] = str(error)

        await asyncio.gather(*map(park, list(self._supervisor.visible())))
        for sandbox_id in list(failures):  # Alone, it may find the memory that it lacked.
            del failures[sandbox_id]
            if instance := self._supervisor.instances.get(sandbox_id):
                await park(instance)
        self._stopping = not failures
        if failures:
            causes = "; ".join(f"{name}: {cause}" for name, cause in list(failures.items())[:10])
            raise EngineError(
                f"Sandboxes that could not be parked, and still run: {len(failures)}. {causes}",
                hint="Remove the cause or kill them, and try again.",
            )

    async def _park_some(self, needed: int) -> bool:
        """False if nothing may be parked."""
        async with self._turn:
            candidates = await self._survey()
            reading = self._gauge.read(int(sum(c.growth for c in candidates) * _FORESIGHT_SECONDS))
            critical = reading.spare < -reading.reserve // 2
            if not (chosen := _choose(candidates, needed - reading.spare, critical=critical)):
                return False
            # A pause is slower than a guest fills memory, so those that work have to wait.
            brakes = {
                each.instance: asyncio.create_task(each.instance.guest[0].hold_still())
                for each in candidates
                if critical and each.working and each.instance.guest
            }
            try:
                for each in chosen:
                    if each.instance.has_clients and not each.in_use:
                        continue  # A client has come since.
                    if brake := brakes.pop(each.instance, None):
                        brake.cancel()
                    await self._park_for_memory(each)
            finally:
                for brake in brakes.values():
                    brake.cancel()
            return True

    async def _survey(self) -> list[_Candidate]:
        began, earlier = time.monotonic(), await self._footprints()
        await asyncio.sleep(_SURVEY_SECONDS)
        candidates, now = [], time.monotonic()
        for instance, footprint in (await self._footprints()).items():
            if (before := earlier.get(instance)) and self._may_try(instance):
                size = footprint.private_bytes
                growth = max(size - before.private_bytes, 0) / (now - began)
                working = footprint.cpu_seconds - before.cpu_seconds > (now - began) * _IDLE_CPU
                in_use = now < instance.used_at + _IDLE_AFTER_SECONDS or instance.has_clients
                candidates.append(_Candidate(instance, size, growth, working, in_use))
        return candidates

    async def _footprints(self) -> dict[Instance, Footprint]:
        found = {}
        for number, instance in enumerate(list(self._supervisor.visible())):
            if instance.guest and instance.state is State.RUNNING:
                with suppress(OSError):  # It has just ended.
                    found[instance] = instance.guest[0].footprint()
            if number % 64 == 63:
                await asyncio.sleep(0)
        return found

    async def _park_for_memory(self, candidate: _Candidate) -> None:
        instance = candidate.instance
        if instance.state is not State.RUNNING:
            return
        try:
            why = "memory ran short"
            await self._park(instance, candidate.private_bytes, why, working=candidate.working)
        except KeikiError as error:
            self._failed_at[instance] = time.monotonic()
            logger.warning("Sandbox %s could not be parked: %s", instance.sandbox.id, error)
        else:
            metrics.PARKED.inc()
            mib = candidate.private_bytes >> 20
            logger.info("Sandbox %s was parked, to free %d MiB", instance.sandbox.id, mib)

    async def _park(self, instance: Instance, size: int, why: str, *, working: bool) -> None:
        sandbox = instance.sandbox
        # Neither its own work nor a published port's traffic would wake it.
        sandbox.parked = "until_room" if working or sandbox.published else "until_used"
        sandbox.parked_bytes = size
        instance.log.event(f"parking: {why}")
        self._supervisor.record(instance)
        pausing = self._supervisor.pause(instance, memory=True)
        await self._journal.flush()
        await asyncio.shield(pausing)

    def _may_try(self, instance: Instance) -> bool:
        return time.monotonic() > self._failed_at.get(instance, -math.inf) + _RETRY_SECONDS

    async def _wake_waiting(self) -> None:
        """With room to spare, or it would only be parked again."""
        for instance in list(self._supervisor.instances.values()):
            sandbox = instance.sandbox
            if (
                sandbox.parked == "until_room"
                and instance.state is State.PAUSED
                and not self._stopping
                and self._may_try(instance)
                and self._gauge.read().spare > 2 * (sandbox.parked_bytes + START_BYTES)
            ):
                try:
                    team = self._team_of(sandbox.team_id)
                    await asyncio.shield(self._supervisor.resume(instance, team, None))
                except KeikiError as error:
                    self._failed_at[instance] = time.monotonic()
                    logger.warning("Sandbox %s could not be woken: %s", sandbox.id, error)


def _choose(candidates: list[_Candidate], short: int, *, critical: bool) -> list[_Candidate]:
    """The idle with the most private memory, and once memory is critical, others too."""
    chosen = []
    for candidate in sorted(candidates, key=lambda c: -c.merit):
        if short > 0 and (candidate.idle or critical):
            chosen.append(candidate)
            short -= candidate.private_bytes
    return chosen[:_CHOSEN_AT_ONCE]
