"""Pauses that the server makes for its own reasons: a lack of memory, or a planned reboot.

A parked sandbox is paused, but its owner did not ask for that. So it keeps its expiry, and any use
wakes it.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from keiki.core.admission import START_BYTES
from keiki.core.instance import Instance
from keiki.core.journal import Journal
from keiki.core.memory_gauge import MemoryGauge
from keiki.core.policy import Team
from keiki.core.shortage import Shortage
from keiki.core.states import State
from keiki.core.supervisor import Supervisor
from keiki.engine.interface import Engine, NoHeadroomError
from keiki.errors import CapacityError, EngineError, KeikiError

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_PARKED_AT_ONCE = 4
# How long each waits for others to finish. The SDKs give a request 60 s.
_REQUEST_WAIT_SECONDS = 40
_STREAM_WAIT_SECONDS = 600
_HOPELESS_WAIT_SECONDS = 5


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
        self._shortage = Shortage(supervisor, gauge, self._park)
        self._waking_bytes = 0
        self._stopping = False

    async def keep_watch(self, engine: Engine) -> None:
        with engine.guarding_memory(self._gauge.budget, self._shortage.hold):
            waking = asyncio.create_task(self._keep_waking())
            try:
                while True:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_LOOK_SECONDS):
                            await self._shortage.critical.wait()
                    try:
                        await self._shortage.relieve()
                    except Exception:
                        logger.exception("The memory watch failed")
            finally:
                waking.cancel()
                self._shortage.release()

    async def wake(self, instance: Instance, team: Team) -> None:
        """Parks idle sandboxes, and waits for busy ones. Raises CapacityError if that fails."""
        sandbox, deadline = instance.sandbox, time.monotonic() + _REQUEST_WAIT_SECONDS
        needed, must_fit = sandbox.parked_bytes + START_BYTES, False
        while instance.state is State.PAUSED and sandbox.parked:
            if not self._has_room(needed):
                if await self._shortage.park_some(needed + self._waking_bytes):
                    continue
                if time.monotonic() < deadline and self._any_awake():
                    await asyncio.sleep(_LOOK_SECONDS)
                    continue
                if must_fit or self._any_awake():
                    raise _no_room()
            try:
                await self._resume(instance, team)
            except NoHeadroomError as error:  # Pages that it shared have to be loaded too.
                needed, must_fit = max(self._gauge.read().spare, 0) + error.lacking_bytes, True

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
                        await self._park(instance, False, for_stop=True)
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

    async def _park(self, instance: Instance, wakes: bool, *, for_stop: bool = False) -> None:
        assert instance.guest
        sandbox, size = instance.sandbox, instance.guest[0].bytes_to_resume()
        # Neither its own work nor a published port's traffic would wake it.
        sandbox.parked = "until_room" if wakes or sandbox.published else "until_used"
        sandbox.parked_bytes, instance.parked_at = size, time.monotonic()
        instance.log.event(f"parking: {'the server stopped' if for_stop else 'memory ran short'}")
        self._supervisor.record(instance)
        # A pause gives up locks, and this one's processes would wake as if they had had them.
        shared = [] if for_stop else [m.volume_id for m in sandbox.mounts if not m.exclusive]
        pausing = self._supervisor.pause(instance, memory=True, keep_locks_on=shared)
        await self._journal.flush()
        await asyncio.shield(pausing)
        if instance.saved:  # It may have freed much before it stopped.
            sandbox.parked_bytes = min(size, instance.saved.checkpoint.memory_bytes)

    async def _resume(self, instance: Instance, team: Team) -> None:
        if instance.state is not State.PAUSED or not instance.sandbox.parked:
            return
        self._waking_bytes += (size := instance.sandbox.parked_bytes)
        try:
            await asyncio.shield(self._supervisor.resume(instance, team, None))
        finally:
            self._waking_bytes -= size

    def _has_room(self, size: int) -> bool:
        return self._gauge.has_room(size + self._waking_bytes)

    def _any_awake(self) -> bool:
        return any(i.state is not State.PAUSED for i in self._supervisor.instances.values())

    async def _keep_waking(self) -> None:
        while True:
            await asyncio.sleep(2 * _LOOK_SECONDS)
            try:
                await self._wake_waiting()
            except Exception:
                logger.exception("Parked sandboxes were not woken")

    async def _wake_waiting(self) -> None:
        """Oldest first, and with room to grow, or each would only be parked again."""
        idle_left = True
        waiting = list(filter(_waits_for_room, self._supervisor.instances.values()))
        without_idle, without_any = await self._shortage.most_room() if waiting else (0, 0)
        for instance in sorted(waiting, key=lambda instance: instance.parked_at):
            needed = instance.sandbox.parked_bytes + START_BYTES
            margin = min(needed, self._gauge.read().reserve)
            may_fit = needed + (margin if without_idle < without_any else 0) <= without_idle
            patience = _STREAM_WAIT_SECONDS if needed <= without_any else _HOPELESS_WAIT_SECONDS
            if self._any_awake():
                needed += margin
            while may_fit and idle_left and not self._has_room(needed):
                idle_left = await self._shortage.park_some(needed + self._waking_bytes)
            if self._stopping or not _waits_for_room(instance):
                continue
            if self._has_room(needed) and self._shortage.may_try(instance):
                try:
                    await self._resume(instance, self._team_of(instance.sandbox.team_id))
                except NoHeadroomError as error:
                    instance.sandbox.parked_bytes = self._gauge.read().spare + error.lacking_bytes
                except KeikiError as error:
                    self._shortage.note_failure(instance, "woken", error)
            elif time.monotonic() > instance.parked_at + patience:
                instance.end_waiting_calls(_no_room())


def _waits_for_room(instance: Instance) -> bool:
    parked = instance.state is State.PAUSED and instance.sandbox.parked
    return parked == "until_room" or bool(parked and instance.has_clients)


def _no_room() -> CapacityError:
    return CapacityError(
        "The sandbox is parked on disk, and the server has no memory left to wake it",
        hint="Kill or pause a sandbox, and try again.",
    )
