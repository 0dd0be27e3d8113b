"""How much more memory the host can give before its out-of-memory killer acts."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from keiki.engine.container.cgroups import Cgroup
from keiki.engine.container.linux import read_text
from keiki.engine.interface import CRITICAL_SHARE, HostMemory, NoHeadroomError, reserve_of

_FLOOR_BYTES = 64 << 20
_NEGLIGIBLE_BYTES = 8 << 20
_HOST = re.compile(r"MemTotal: +(\d+).*MemAvailable: +(\d+)", re.DOTALL)
# The limit, the usage, and the lines of memory.stat that the kernel can take back.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"
_V2 = "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"


class Headroom:
    """Belongs to the event loop."""

    def __init__(self, top: Cgroup, zygotes: Cgroup) -> None:
        self.shed: Callable[[], int] = lambda: 0
        """Frees what is only a cache, and says how much."""
        self.budget: int | None = None
        """The most that machines and checkpoints should hold."""
        self.guarded = False
        """Until then machines must start whatever is left, or a daemon could not come up."""
        self._top = top
        self._zygotes = zygotes
        self._promised = 0
        own = Path(top.folders["memory"])
        self._groups = [
            (group, files)
            for group in (own, *own.parents)
            for files in (_V1, _V2)
            if (group / files[0]).exists()
        ]

    def read(self) -> HostMemory:
        total, available = self.total_and_available()
        used, shared = self._top.memory().private, self._zygotes.memory().private
        return HostMemory(total, available - self._promised, used, min(shared, used))

    def require_calm(self) -> None:
        """A guest that ran now would only take what is needed to park others."""
        if self.guarded:
            total, available = self.total_and_available()
            if available < reserve_of(total) * CRITICAL_SHARE:
                raise NoHeadroomError(reserve_of(total) - available)

    @contextmanager
    def taking(self, size: int, *, budgeted: bool = False) -> Iterator[None]:
        """For a block that allocates `size`, which the kernel's figures show only afterwards."""
        if size < _NEGLIGIBLE_BYTES:
            yield
            return
        short = size + self._promised + _FLOOR_BYTES - self.total_and_available()[1]
        if budgeted and self.budget:
            short = max(short, size + self._promised + self._top.memory().private - self.budget)
        if short > 0 and (short := short - self.shed()) > 0:
            raise NoHeadroomError(short)
        self._promised += size
        try:
            yield
        finally:
            self._promised -= size

    def total_and_available(self) -> tuple[int, int]:
        found = _HOST.search(read_text("/proc/meminfo"))
        assert found
        host_total = total = int(found[1]) << 10
        available = int(found[2]) << 10
        for group, (limit_file, usage_file, cache_lines) in self._groups:
            with suppress(ValueError):  # "max"
                if (limit := int(read_text(f"{group}/{limit_file}"))) < host_total:
                    stat = read_text(f"{group}/memory.stat")
                    cache = sum(map(int, re.findall(cache_lines, stat, re.MULTILINE)))
                    free = limit - int(read_text(f"{group}/{usage_file}")) + cache
                    total, available = min(total, limit), min(available, free)
        return total, available
