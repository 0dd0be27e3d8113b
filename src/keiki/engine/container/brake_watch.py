"""The program behind brake.py. It freezes the group of all machines, and says so on its socket."""

import json
import math
import os
import select
import sys
from contextlib import suppress

from keiki.engine.container.cgroups import Cgroup
from keiki.engine.container.headroom import Headroom
from keiki.engine.interface import CRITICAL_SHARE, reserve_of

# In bytes a second, which sets how soon the next look must come. Huge pages fill that fast.
_GROWTH_PER_CORE, _MOST_GROWTH = 16 << 30, 256 << 30
_LEAST_SECONDS, _MOST_SECONDS = 0.001, 0.5
_NICENESS = -20
_DAEMON = 0


def watch(top: Cgroup) -> None:
    """Until the daemon has gone."""
    headroom, line, rest = Headroom(top, top), math.inf, 0.0
    fastest = min(_GROWTH_PER_CORE * len(os.sched_getaffinity(0)), _MOST_GROWTH)
    while not select.select([_DAEMON], [], [], rest)[0]:
        total, available = headroom.total_and_available()
        line = min(max(line, available * CRITICAL_SHARE), reserve_of(total) * CRITICAL_SHARE)
        if available < line:
            top.start_freezing()
            os.write(_DAEMON, b"!")
            line = available * CRITICAL_SHARE  # Again only if it goes on falling.
        # At worst, the next look finds half of what the line leaves.
        rest = min(max((available - line / 2) / fastest, _LEAST_SECONDS), _MOST_SECONDS)


if __name__ == "__main__":
    group = Cgroup(**json.loads(sys.argv[1]))
    with suppress(PermissionError):
        os.nice(_NICENESS)
    with suppress(BrokenPipeError):
        watch(group)
    group.thaw()
