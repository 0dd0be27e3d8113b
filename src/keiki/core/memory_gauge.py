"""How far the sandboxes are from running the host, or their budget, out of memory."""

import time
from dataclasses import dataclass, replace

from keiki.engine.interface import CRITICAL_SHARE, Engine, HostMemory, reserve_of

_FRESH_SECONDS = 0.01


@dataclass(frozen=True)
class Reading:
    spare: int
    """Bytes beyond the reserve. Below 0, nothing is admitted and sandboxes are parked."""
    reserve: int

    @property
    def critical(self) -> bool:
        return self.spare + self.reserve < self.reserve * CRITICAL_SHARE


class MemoryGauge:
    def __init__(self, engine: Engine, budget_mib: int | None) -> None:
        self._engine = engine
        self.budget = budget_mib and budget_mib << 20
        self._last: tuple[float, HostMemory] | None = None

    def read(self) -> Reading:
        memory = self._memory()
        limits = [(memory.total, memory.available)]
        if self.budget:
            limits.append((self.budget, self.budget - memory.used))
        spare, reserve = min(
            (available - reserve_of(total), reserve_of(total)) for total, available in limits
        )
        return Reading(spare, reserve)

    def has_room(self, size: int) -> bool:
        """Drops what is only a cache, if that is what it takes."""
        if size > self.read().spare:
            before, freed = self._memory(), self._engine.shed_memory()
            if freed:  # The kernel's figures will show it only once those processes have exited.
                after = replace(
                    before, available=before.available + freed, used=before.used - freed
                )
                self._last = time.monotonic(), after
        return size <= self.read().spare

    def used(self) -> int:
        """By machines and checkpoints."""
        return self._memory().used

    def forget(self) -> None:
        self._last = None

    def _memory(self) -> HostMemory:
        if not self._last or time.monotonic() > self._last[0] + _FRESH_SECONDS:
            memory = self._engine.memory()
            self._last = time.monotonic(), memory
        return self._last[1]
