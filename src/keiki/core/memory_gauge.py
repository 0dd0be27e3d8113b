"""How far the sandboxes are from running the host, or their budget, out of memory."""

import time
from dataclasses import dataclass, replace

from keiki.engine.interface import Engine, HostMemory

_MAX_RESERVE_BYTES = 2 << 30
_FRESH_SECONDS = 0.01


@dataclass(frozen=True)
class Reading:
    spare: int
    """Bytes beyond the reserve. Below 0, nothing is admitted and sandboxes are parked."""
    reserve: int
    """Room for sandboxes to grow into, and for a pause to copy their pages."""


class MemoryGauge:
    def __init__(self, engine: Engine, budget_mib: int | None) -> None:
        self._engine = engine
        self._budget = budget_mib and budget_mib << 20
        self._last: tuple[float, HostMemory] | None = None

    def read(self, foreseen: int = 0) -> Reading:
        """`foreseen` growth counts against the host only: passing a budget kills nothing."""
        memory = self._memory()
        limits = [(memory.total, memory.available - foreseen)]
        if self._budget:
            limits.append((self._budget, self._budget - memory.used))
        spare, reserve = min(
            (available - (reserve := min(total // 8, _MAX_RESERVE_BYTES)), reserve)
            for total, available in limits
        )
        return Reading(spare, reserve)

    def has_room(self, size: int, foreseen: int = 0) -> bool:
        """Drops what is only a cache, if that is what it takes."""
        if size > self.read(foreseen).spare:
            before, freed = self._memory(), self._engine.shed_memory()
            if freed:  # The kernel's figures will show it only once those processes have exited.
                after = replace(
                    before, available=before.available + freed, used=before.used - freed
                )
                self._last = time.monotonic(), after
        return size <= self.read(foreseen).spare

    def _memory(self) -> HostMemory:
        if not self._last or time.monotonic() > self._last[0] + _FRESH_SECONDS:
            memory = self._engine.memory()
            self._last = time.monotonic(), memory
        return self._last[1]
