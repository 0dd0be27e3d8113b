"""Keeps a few restores of each busy template parked just short of their first instruction.

A spare has no identity and no network, and its guest has never run. Whoever takes it wires it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from keiki.engine.container import metrics
from keiki.engine.container.checkpoint import ContainerCheckpoint
from keiki.engine.container.machine import ContainerMachine
from keiki.engine.container.restore import Parking
from keiki.engine.interface import Resources, Wiring
from keiki.errors import EngineError, KeikiError

# A template is busy once it is started twice within this time, and until it is not for as long.
_BUSY_SECONDS = 60
# Refilling waits, so as not to slow the first command of the sandbox that was just handed out.
_REFILL_AFTER_SECONDS = 0.02
_MAX_BUSY_TEMPLATES = 8

_Kind = tuple[ContainerCheckpoint, Resources]

_log = logging.getLogger(__name__)


@dataclass
class _Spare:
    restoring: "asyncio.Task[ContainerMachine]"
    parked: asyncio.Event
    wiring: "asyncio.Future[Wiring | None]"


@dataclass
class _Shelf:
    spares: list[_Spare] = field(default_factory=list)
    timers: list[asyncio.TimerHandle] = field(default_factory=list)
    usable: bool = True
    """False if its guest needs its network to be restored, such as for a bound address."""


class Spares:
    def __init__(
        self,
        per_template: int,
        restore: Callable[[ContainerCheckpoint, Resources, Parking], Awaitable[ContainerMachine]],
    ) -> None:
        self._per_template = per_template
        self._restore = restore
        self._shelves: dict[_Kind, _Shelf] = {}
        self._unwinding: set[asyncio.Task[ContainerMachine]] = set()

    async def take(
        self, checkpoint: ContainerCheckpoint, resources: Resources, wiring: Wiring | None
    ) -> ContainerMachine | None:
        """Notes the demand, and gives a running machine if one was parked.

        It may have used `wiring` even if it gives none.
        """
        kind = checkpoint, resources
        if busy := self._shelves.get(kind):
            shelf = busy
        elif self._per_template and len(self._shelves) < _MAX_BUSY_TEMPLATES:
            shelf = self._shelves[kind] = _Shelf()
            checkpoint.on_release = self._clear_all_of
        else:
            return None
        for timer in shelf.timers:
            timer.cancel()
        later = asyncio.get_running_loop().call_later
        shelf.timers = [later(_BUSY_SECONDS, self._clear, kind)]
        if busy:
            shelf.timers.append(later(_REFILL_AFTER_SECONDS, self._refill, kind))
        if not (spare := next((s for s in shelf.spares if s.parked.is_set()), None)):
            return None
        shelf.spares.remove(spare)
        spare.wiring.set_result(wiring)
        try:
            machine = await spare.restoring
        except EngineError as error:  # Nothing watches a spare, so its death shows only now.
            _log.warning("A spare could not be used: %s", error)
            return None
        metrics.SPARES_TAKEN.inc()
        return machine

    def clear(self) -> None:
        for kind in list(self._shelves):
            self._clear(kind)

    async def close(self) -> None:
        self.clear()
        await asyncio.gather(*self._unwinding, return_exceptions=True)

    def _refill(self, kind: _Kind) -> None:
        shelf = self._shelves[kind]
        while shelf.usable and len(shelf.spares) < self._per_template:
            shelf.spares.append(self._make(kind, shelf))

    def _make(self, kind: _Kind, shelf: _Shelf) -> _Spare:
        async def park() -> Wiring | None:
            spare.parked.set()
            with metrics.SPARES.track_inprogress():
                return await spare.wiring

        async def restore() -> ContainerMachine:
            with kind[0].used():
                return await self._restore(*kind, park)

        def ended(task: "asyncio.Task[ContainerMachine]") -> None:
            self._unwinding.discard(task)
            with suppress(KeikiError):
                task.result()
            if spare in shelf.spares:
                shelf.spares.remove(spare)
                shelf.usable = False

        wiring = asyncio.get_running_loop().create_future()
        spare = _Spare(asyncio.create_task(restore()), asyncio.Event(), wiring)
        spare.restoring.add_done_callback(ended)
        return spare

    def _clear_all_of(self, checkpoint: ContainerCheckpoint) -> None:
        for kind in [kind for kind in self._shelves if kind[0] is checkpoint]:
            self._clear(kind)

    def _clear(self, kind: _Kind) -> None:
        if shelf := self._shelves.pop(kind, None):
            for timer in shelf.timers:
                timer.cancel()
            while shelf.spares:
                spare = shelf.spares.pop()
                spare.wiring.set_exception(EngineError("The spare is not needed"))
                spare.wiring.exception()  # It may fail before it parks, and never look.
                self._unwinding.add(spare.restoring)
