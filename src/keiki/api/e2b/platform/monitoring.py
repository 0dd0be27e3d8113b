"""A sandbox's metrics and logs."""

import json
import sys
from contextlib import suppress
from datetime import datetime
from typing import get_args

from typing_extensions import TypedDict

from keiki.api.common import Call, RouteTable
from keiki.api.e2b.platform import requests
from keiki.api.e2b.platform.requests import LogLevel, SandboxId
from keiki.api.e2b.wire import MIB, moment
from keiki.core import LogRecord, Operation, Sample, Sandbox, SandboxNotFoundError

routes = RouteTable()

_LEVELS = get_args(LogLevel)


class SandboxMetric(TypedDict):
    timestamp: datetime
    timestampUnix: int
    cpuCount: int
    cpuUsedPct: float
    memUsed: int
    memTotal: int
    memCache: int
    diskUsed: int
    diskTotal: int


class SandboxesWithMetrics(TypedDict):
    sandboxes: dict[str, SandboxMetric]


class SandboxLog(TypedDict):
    timestamp: datetime
    line: str


class SandboxLogEntry(TypedDict):
    timestamp: datetime
    message: str
    level: LogLevel
    fields: dict[str, str]


class SandboxLogs(TypedDict):
    logs: list[SandboxLog]
    logEntries: list[SandboxLogEntry]


class SandboxLogsV2(TypedDict):
    logs: list[SandboxLogEntry]


def _metric(sandbox: Sandbox, sample: Sample) -> SandboxMetric:
    return {
        "timestamp": moment(sample.time),
        "timestampUnix": int(sample.time),
        "cpuCount": sandbox.resources.cpus,
        "cpuUsedPct": sample.cpu_percent,
        "memUsed": sample.memory_bytes,
        "memTotal": sandbox.resources.memory_mib * MIB,
        "memCache": sample.cache_bytes,
        "diskUsed": sample.disk_bytes,
        "diskTotal": sandbox.resources.disk_mib * MIB,
    }


@routes.add("GET", "/sandboxes/{sandboxID}/metrics", verb=Operation.READ, errors=(404,))
async def get_metrics(
    call: Call, sandbox_id: SandboxId, query: requests.MetricsQuery
) -> list[SandboxMetric]:
    """Samples from the second `start` through the second `end`, oldest first."""
    sandbox = call.core.get(call.caller, sandbox_id)
    end = None if query.end is None else query.end + 1
    samples = await call.core.samples(call.caller, sandbox_id, start=query.start, end=end)
    return [_metric(sandbox, sample) for sample in samples]


@routes.add("GET", "/sandboxes/metrics", verb=Operation.READ)
async def get_latest_metrics(
    call: Call, query: requests.LatestMetricsQuery
) -> SandboxesWithMetrics:
    """The newest sample of each of these sandboxes that has one."""
    latest = {}
    for sandbox_id in query.sandbox_ids:
        with suppress(SandboxNotFoundError):
            sandbox = call.core.get(call.caller, sandbox_id)
            if samples := await call.core.samples(call.caller, sandbox_id):
                latest[sandbox_id] = _metric(sandbox, samples[-1])
    return {"sandboxes": latest}


def _entry(record: LogRecord) -> SandboxLogEntry:
    return {
        "timestamp": moment(record.time),
        "message": record.text,
        "level": "warn" if record.stream == "stderr" else "info",
        "fields": {"logger": record.source, "stream": record.stream},
    }


def _line(entry: SandboxLogEntry) -> SandboxLog:
    line = json.dumps({"level": entry["level"], "message": entry["message"], **entry["fields"]})
    return {"timestamp": entry["timestamp"], "line": line}


@routes.add("GET", "/sandboxes/{sandboxID}/logs", verb=Operation.READ, errors=(404,))
async def get_logs(call: Call, sandbox_id: SandboxId, query: requests.LogQuery) -> SandboxLogs:
    """Lifecycle events and commands' output, oldest first. They outlive the sandbox."""
    start = None if query.start is None else query.start / 1000
    page = await call.core.logs(call.caller, sandbox_id, start=start, limit=query.limit)
    entries = list(map(_entry, page.records))
    return {"logs": list(map(_line, entries)), "logEntries": entries}


@routes.add("GET", "/v2/sandboxes/{sandboxID}/logs", verb=Operation.READ, errors=(404,))
async def search_logs(
    call: Call, sandbox_id: SandboxId, query: requests.LogQueryV2
) -> SandboxLogsV2:
    """The log entries that match, going forward or backward from `cursor`."""
    cursor = None if query.cursor is None else query.cursor / 1000
    backward = query.direction == "backward"
    page = await call.core.logs(
        call.caller,
        sandbox_id,
        start=None if backward else cursor,
        end=cursor if backward else None,
        limit=sys.maxsize,  # It applies to the matches. The log itself is bounded.
        newest_first=backward,
    )
    shown = _LEVELS[_LEVELS.index(query.level) :]
    entries = [_entry(record) for record in page.records if query.search in record.text]
    return {"logs": [entry for entry in entries if entry["level"] in shown][: query.limit]}
