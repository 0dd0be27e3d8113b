"""The core's series in Prometheus's default registry."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Counter, Gauge, Histogram

from keiki.core.states import State

_OPERATIONS = (
    "create",
    "fork",
    "capture",
    "start",
    "pause",
    "resume",
    "snapshot",
    "kill",
    "rollback",
    "promote",
    "diff",
)
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_seconds = Histogram(
    "keiki_operation_seconds", "Time of operations that succeeded", ["operation"], buckets=_BUCKETS
)
_failures = Counter("keiki_operation_failures", "Operations that failed", ["operation"])
_sandboxes = Gauge("keiki_sandboxes", "Sandboxes by state", ["state"])
_ended = Counter("keiki_sandboxes_ended", "Sandboxes that ended", ["reason"])
_refused = Counter("keiki_refusals", "Requests and copies that were refused", ["reason"])

SNAPSHOTS = Gauge("keiki_snapshots", "Stored snapshots and templates")
SANDBOXES: dict[State, Gauge] = {
    state: _sandboxes.labels(state) for state in State if state is not State.ENDED
}
ENDED = {
    reason: _ended.labels(reason)
    for reason in ("killed", "expired", "died", "undelivered", "lost", "promoted")
}
REFUSED = {
    reason: _refused.labels(reason)
    for reason in ("key", "rate", "server_limit", "team_limit", "key_limit")
}
_SERIES = {name: (_seconds.labels(name), _failures.labels(name)) for name in _OPERATIONS}


@contextmanager
def measured(operation: str) -> Iterator[None]:
    seconds, failures = _SERIES[operation]
    began = time.perf_counter()
    try:
        yield
    except Exception:
        failures.inc()
        raise
    seconds.observe(time.perf_counter() - began)
