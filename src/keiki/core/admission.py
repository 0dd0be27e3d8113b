"""Who may run how much. A place is taken before any waiting, so counts are exact."""

from collections import Counter
from collections.abc import Callable

from keiki.core import metrics
from keiki.core.errors import TeamLimitError
from keiki.core.memory_gauge import MemoryGauge
from keiki.core.policy import Principal, Team
from keiki.core.sandbox import Sandbox
from keiki.errors import CapacityError, ForbiddenError

START_BYTES = 6 << 20
"""Set aside for a sandbox until it runs, and its real use shows."""


def no_memory() -> CapacityError:
    metrics.REFUSED["memory"].inc()
    return CapacityError(
        "The server has no memory left for another sandbox", hint="Kill or pause a sandbox."
    )


class Admission:
    def __init__(
        self, max_sandboxes: int, resident_mib: Callable[[str], int], gauge: MemoryGauge
    ) -> None:
        """`resident_mib` gives the host memory that a team's checkpoints hold."""
        self._max_sandboxes = max_sandboxes
        self._resident_mib = resident_mib
        self._gauge = gauge
        self._starting: set[Sandbox] = set()
        self._running: set[Sandbox] = set()
        self._running_by_team: Counter[str] = Counter()
        self._memory_by_team: Counter[str] = Counter()
        self.alive_by_key: Counter[str] = Counter()
        """Paused sandboxes too."""

    def require_key_room(self, caller: Principal, count: int) -> None:
        alive = self.alive_by_key[caller.key_id]
        if caller.policy and 0 < caller.policy.max_sandboxes < alive + count:
            metrics.REFUSED["key_limit"].inc()
            raise ForbiddenError(
                f"{count} more would exceed this key's limit of "
                f"{caller.policy.max_sandboxes} sandboxes; it has {alive}"
            )

    def memory_room(self, team: Team) -> float:
        """MiB that the team's running sandboxes may have in all. Ask once per request."""
        if not team.max_memory_mib:
            return float("inf")
        return team.max_memory_mib - self._resident_mib(team.id)

    def require_memory(self, team: Team, room: float, more_mib: int) -> None:
        if self._memory_by_team[team.id] + more_mib > room:
            metrics.REFUSED["team_limit"].inc()
            raise TeamLimitError(
                f"The team's sandboxes and snapshots may hold {team.max_memory_mib} MiB of memory",
                hint="Kill or pause a sandbox, or delete a snapshot.",
            )

    def admit(self, team: Team, sandbox: Sandbox, memory_room: float) -> None:
        if 0 < team.max_sandboxes <= self._running_by_team[team.id]:
            metrics.REFUSED["team_limit"].inc()
            raise TeamLimitError(
                f"The team has reached its limit of {team.max_sandboxes} running sandboxes"
            )
        self.require_memory(team, memory_room, sandbox.resources.memory_mib)
        if len(self._running) >= self._max_sandboxes:
            metrics.REFUSED["server_limit"].inc()
            raise CapacityError(
                f"The server has reached its limit of {self._max_sandboxes} running sandboxes",
                hint="Kill or pause a sandbox, or raise --max-sandboxes.",
            )
        if not self._gauge.has_room((len(self._starting) + 1) * START_BYTES):
            raise no_memory()
        self._starting.add(sandbox)
        self.enter(sandbox)

    def started(self, sandbox: Sandbox) -> None:
        self._starting.discard(sandbox)

    def enter(self, sandbox: Sandbox) -> None:
        """Take a place whether or not there is room."""
        self._running.add(sandbox)
        self._running_by_team[sandbox.team_id] += 1
        self._memory_by_team[sandbox.team_id] += sandbox.resources.memory_mib

    def leave(self, sandbox: Sandbox) -> None:
        """Safe to repeat."""
        self._starting.discard(sandbox)
        if sandbox in self._running:
            self._running.remove(sandbox)
            self._running_by_team[sandbox.team_id] -= 1
            self._memory_by_team[sandbox.team_id] -= sandbox.resources.memory_mib
