"""How far the sandboxes are from running the host, or their budget, out of memory."""

import time
from dataclasses import dataclass, replace

from keiki.engine.interface import Engine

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
        self._last: tuple[float, Reading] | None = None

    def read(self) -> Reading:
        if self._last and time.monotonic() < self._last[0] + _FRESH_SECONDS:
            return self._last[1]
        memory = self._engine.memory()
        limits = [(memory.total, memory.available)]
        if self._budget:
            limits.append((self._budget, self._budget - memory.used))
        spare, reserve = min(
            (available - (reserve := min(total // 8, _MAX_RESERVE_BYTES)), reserve)
            for total, available in limits
        )
        self._last = time.monotonic(), Reading(spare, reserve)
        return self._last[1]

    def has_room(self, size: int) -> bool:
        """Drops what is only a cache, if that is what it takes."""
        if size > (reading := self.read()).spare and (freed := self._engine.shed_memory()):
            # The kernel's figures will show it only once those processes have exited.
            self._last = time.monotonic(), replace(reading, spare=reading.spare + freed)
            return size <= reading.spare + freed
        return size <= reading.spare
