"""Runs each guest on as many cores as it has CPUs, so that `nproc` and thread pools fit it.

This is no limit, which is the control group's job: a guest may widen its own set. Busy guests are
moved apart, or two could share a core while others idle.
"""

import heapq
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from keiki.engine.container.cgroups import Cgroup

# In cores' worth of CPU time.
_BUSY = 0.2
_WORTH_A_MOVE = 0.2
_MOVES_PER_ROUND = 8


class Seat:
    def __init__(self, cgroup: Cgroup, cores: set[int]) -> None:
        self.cores = cores
        self._cgroup = cgroup

    def move(self, cores: set[int]) -> None:
        """Threads whose cores the guest has chosen stay where they are."""
        old, self.cores = self.cores, cores
        for thread in self._cgroup.threads():
            with suppress(OSError):
                if os.sched_getaffinity(thread) == old:
                    os.sched_setaffinity(thread, cores)


class Cores:
    """Belongs to the event loop."""

    def __init__(self) -> None:
        self._all = sorted(os.sched_getaffinity(0))
        self._next = 0
        self._balanced_at = time.monotonic()

    def seat(self, cgroup: Cgroup, agent: int, count: int) -> Seat | None:
        """None for a guest that is as large as the host."""
        if count >= len(self._all):
            return None
        with suppress(ProcessLookupError):
            seat = Seat(cgroup, os.sched_getaffinity(agent))
            first, self._next = self._next, self._next + count
            seat.move({self._all[i % len(self._all)] for i in range(first, self._next)})
            return seat
        return None

    def balance(self, cpu_seconds: Mapping[Seat, float]) -> None:
        """Takes what each guest has used since the last call."""
        before, self._balanced_at = self._balanced_at, time.monotonic()
        elapsed = self._balanced_at - before
        busy = {s: used / elapsed for s, used in cpu_seconds.items() if used > _BUSY * elapsed}
        load = dict.fromkeys(self._all, 0.0)

        def count(seat: Seat, rate: float) -> None:
            for core in seat.cores:
                load[core] += rate / len(seat.cores)

        for seat, rate in busy.items():
            count(seat, rate)
        moves = 0
        for seat, rate in busy.items():
            count(seat, -rate)
            best = set(heapq.nsmallest(len(seat.cores), load, key=load.__getitem__))
            gain = sum(load[core] for core in seat.cores) - sum(load[core] for core in best)
            if gain > _WORTH_A_MOVE and (moves := moves + 1) <= _MOVES_PER_ROUND:
                with suppress(FileNotFoundError):  # it has ended
                    seat.move(best)
            count(seat, rate)
