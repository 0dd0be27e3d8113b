"""What a benchmark measures, and how."""

import asyncio
import math
import os
import re
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

MIB = 1 << 20

_QUIET_CORES = 0.15
_SETTLE_SECONDS = 3


@dataclass
class Samples:
    values: list[float] = field(default_factory=list)
    cpu_seconds: float = 0
    """Of the whole host, from each start until it was quiet again."""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def p99(self) -> float:
        """By nearest rank, so the slowest of fewer than 100."""
        return sorted(self.values)[math.ceil(0.99 * len(self.values)) - 1]

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.values.append(time.perf_counter() - start)

    async def time(self, work: Callable[[], Awaitable[object]], times: int = 1) -> "Samples":
        """Time `work` on a quiet host, and count the CPU of what it leaves to the background."""
        await settle()
        before = busy_seconds()
        for _ in range(times):
            with self.timing():
                await work()
        await settle()
        self.cpu_seconds += busy_seconds() - before
        return self


@dataclass
class Row:
    name: str
    keiki: Samples
    baseline: Samples | None = None
    against: str = ""
    """What the baseline is."""
    target: float | None = None
    """The most that the ratio to the baseline should be."""
    limit: float | None = None
    """The most that the figure itself should be."""
    unit: Literal["s", "MiB"] = "s"
    floor: float | None = None
    """What the workload would take if Keiki took no time."""

    @property
    def ratio(self) -> float | None:
        return self.keiki.median / self.baseline.median if self.baseline else None

    @property
    def met(self) -> bool | None:
        if self.limit is not None:
            return self.keiki.median <= self.limit
        return None if self.target is None or self.ratio is None else self.ratio <= self.target


def cores() -> int:
    return len(os.sched_getaffinity(0))


def busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


async def settle() -> None:
    """Wait until the host is nearly idle, or has plainly something else to do."""
    for _ in range(_SETTLE_SECONDS * 10):
        before = busy_seconds()
        await asyncio.sleep(0.1)
        if busy_seconds() - before <= 0.1 * _QUIET_CORES:
            return


def _meminfo() -> dict[str, float]:
    found = re.findall(r"^(\w+): +(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return {name: int(size) / 1024 for name, size in found}


def used_mib() -> float:
    """Every page of the host that is not free: processes, caches and the kernel's own objects."""
    info = _meminfo()
    on_cpu_lists = re.findall(r"^ +count: +(\d+)", Path("/proc/zoneinfo").read_text(), re.MULTILINE)
    return info["MemTotal"] - info["MemFree"] - sum(map(int, on_cpu_lists)) / 256


def fits(mib: float) -> bool:
    return mib < 0.9 * _meminfo()["MemAvailable"]
