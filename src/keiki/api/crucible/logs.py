"""A sandbox's durable log."""

from typing import Literal

from pydantic import BaseModel, Field

from keiki.api.common import Call, RouteTable
from keiki.api.crucible.dialect import SandboxId
from keiki.api.crucible.fields import Offset
from keiki.core import Operation, SandboxNotFoundError
from keiki.core.records import LogSource, LogStream

routes = RouteTable()


class LogsQuery(BaseModel):
    since: Offset | None = Field(None, description="A `next_offset`. Default: the last 64 KiB.")
    source: Literal["all"] | LogSource = "all"


class LogRecord(BaseModel):
    time_ms: int
    source: LogSource
    stream: LogStream
    text: str


class LogsResponse(BaseModel):
    records: list[LogRecord]
    next_offset: int


@routes.add("GET", "/sandboxes/{id}/logs", verb=Operation.READ)
async def read_logs(call: Call, sandbox_id: SandboxId, query: LogsQuery) -> LogsResponse:
    """Read up to 5000 records. They outlive the sandbox, and an unknown one has none."""
    source = None if query.source == "all" else query.source
    try:
        page = await call.core.logs(call.caller, sandbox_id, offset=query.since, source=source)
    except SandboxNotFoundError:
        return LogsResponse(records=[], next_offset=0)
    records = [
        LogRecord(
            time_ms=int(each.time * 1000), source=each.source, stream=each.stream, text=each.text
        )
        for each in page.records
    ]
    return LogsResponse(records=records, next_offset=page.next_offset)
