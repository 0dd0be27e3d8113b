"""A sandbox's recent use of CPU, memory and disk."""

import struct
import time

from keiki.core.records import Sample
from keiki.engine.interface import Usage

MAX_SAMPLES = 720
_PACKED = struct.Struct("ddqqq")  # A fifth of the size of the objects, which a thousand multiply.


class Samples:
    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._packed = bytearray()
        self.restart()

    def __bool__(self) -> bool:
        return bool(self._packed)

    @property
    def latest(self) -> Sample | None:
        return Sample(*_PACKED.unpack(self._packed[-_PACKED.size :])) if self else None

    def restart(self) -> None:
        """A new machine counts its CPU time from zero."""
        self._clock, self._cpu_seconds = time.monotonic(), 0.0

    def add(self, usage: Usage) -> None:
        clock = time.monotonic()
        available = max(clock - self._clock, 1e-6) * self._cpus
        percent = min(max(100 * (usage.cpu_seconds - self._cpu_seconds) / available, 0), 100)
        self._clock, self._cpu_seconds = clock, usage.cpu_seconds
        self._packed += _PACKED.pack(
            time.time(), percent, usage.memory_bytes, usage.cache_bytes, usage.disk_bytes
        )
        del self._packed[: -MAX_SAMPLES * _PACKED.size]

    def between(self, start: float | None, end: float | None) -> list[Sample]:
        return [
            Sample(*fields)
            for fields in _PACKED.iter_unpack(bytes(self._packed))
            if (start is None or fields[0] >= start) and (end is None or fields[0] <= end)
        ]
