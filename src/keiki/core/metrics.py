"""The core's series in Prometheus's default registry."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import Counter, Gauge, Histogram

from keiki.core.agent import AgentError
from keiki.core.states import State
from keiki.engine.interface import Engine
from keiki.errors import CapacityError, EngineError, HostError, KeikiError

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
_CAUSES = {
    CapacityError: "capacity",
    AgentError: "agent",
    EngineError: "engine",
    HostError: "host",
    KeikiError: "refused",
}
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_seconds = Histogram(
    "keiki_operation_seconds", "Time of operations that succeeded", ["operation"], buckets=_BUCKETS
)
_failures = Counter("keiki_operation_failures", "Operations that failed", ["operation", "cause"])
_sandboxes = Gauge("keiki_sandboxes", "Sandboxes by state", ["state"])
_memory = Gauge("keiki_memory_bytes", "Held by zygotes, by sandboxes alone, or by none", ["kind"])
_disk_free = Gauge("keiki_disk_free_bytes", "Free space for the data folder")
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
    for reason in ("key", "rate", "server_limit", "team_limit", "key_limit", "memory")
}
PARKED = Counter("keiki_sandboxes_parked", "Sandboxes that were paused for lack of memory")
_SECONDS = {name: _seconds.labels(name) for name in _OPERATIONS}
_FAILURES = {
    (name, cause): _failures.labels(name, cause)
    for name in _OPERATIONS
    for cause in (*_CAUSES.values(), "internal")
}


@contextmanager
def measured(operation: str) -> Iterator[None]:
    began = time.perf_counter()
    try:
        yield
    except Exception as error:
        causes = (cause for kind, cause in _CAUSES.items() if isinstance(error, kind))
        _FAILURES[operation, next(causes, "internal")].inc()
        raise
    _SECONDS[operation].observe(time.perf_counter() - began)


@contextmanager
def reporting(engine: Engine) -> Iterator[None]:
    """The host's figures are read when they are asked for."""
    gauges: dict[Gauge, Callable[[], float]] = {
        _memory.labels("shared"): lambda: engine.memory().shared,
        _memory.labels("private"): lambda: (memory := engine.memory()).used - memory.shared,
        _memory.labels("available"): lambda: engine.memory().available,
        _disk_free: engine.free_disk_bytes,
    }
    for gauge, read in gauges.items():
        gauge.set_function(read)
    try:
        yield
    finally:
        for gauge in gauges:
            gauge.set_function(float)
