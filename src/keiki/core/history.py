"""What outlives a sandbox: its log and why it ended."""

import codecs
import shlex
import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from keiki.core.agent import Command, Exit, Output
from keiki.core.errors import SandboxNotFoundError
from keiki.core.journal import LOG_BYTES, Journal
from keiki.core.records import LogPage, LogRecord, LogSource, LogStream

MAX_ENDED = 10_000
MAX_ENDED_LOG_BYTES = 256 * 1024 * 1024
TAIL_BYTES = 64 * 1024
_MAX_EVENT_CHARACTERS = 4096
_MAX_RECORD_BYTES = 256 * 1024  # A log is cut by whole records.
_RECORD_OVERHEAD = 64  # Counted with each record, so that tiny ones are bounded too.


@dataclass(slots=True)
class Log:
    """One sandbox's log. It is also the observer of that sandbox's agent."""

    journal: Journal
    sandbox_id: str
    team_id: str
    end: int = 0
    cause: str | None = None

    def append(self, source: LogSource, stream: LogStream, data: bytes | memoryview) -> None:
        if self.cause is not None:
            return
        self.end += len(data) + _RECORD_OVERHEAD
        self.journal.put_log(
            {
                "sandbox_id": self.sandbox_id,
                "position": self.end,
                "time": time.time(),
                "source": source,
                "stream": stream,
                "data": data,
            }
        )

    def event(self, text: str, source: LogSource = "sandbox") -> None:
        self.append(source, "event", text[:_MAX_EVENT_CHARACTERS].encode(errors="replace"))

    def started(self, pid: int, command: Command) -> None:
        self.event(f"exec: {shlex.join(command.argv)}", "exec")

    def output(self, pid: int, output: Output) -> None:
        stream: LogStream = "stderr" if output.channel == "stderr" else "stdout"
        for start in range(0, len(output.view), _MAX_RECORD_BYTES):
            self.append("exec", stream, output.view[start : start + _MAX_RECORD_BYTES])

    def exited(self, pid: int, exit: Exit) -> None:
        self.event(f"exit {exit.code}", "exec")

    async def read(
        self,
        offset: int | None,
        source: LogSource | None,
        start: float | None,
        end: float | None,
        limit: int,
        newest_first: bool,
    ) -> LogPage:
        position = max(0, self.end - TAIL_BYTES) if offset is None else min(offset, self.end)
        rows = await self.journal.read_log(self.sandbox_id, position)
        # A character may be split between two records of one stream.
        decoder = codecs.getincrementaldecoder("utf-8")
        decoders: dict[object, codecs.IncrementalDecoder] = defaultdict(lambda: decoder("replace"))
        records: list[LogRecord] = []
        for row in rows:
            if len(records) == limit and not newest_first:
                break
            # A tail may begin inside a record, and one record can be many times its size.
            data, position = row["data"][position - row["position"] :], row["position"]
            if (
                source in (None, row["source"])
                and (start is None or row["time"] >= start)
                and (end is None or row["time"] <= end)
            ):
                text = decoders[row["source"], row["stream"]].decode(data)
                records.append(LogRecord(row["time"], row["source"], row["stream"], text))
        return LogPage(records[::-1][:limit] if newest_first else records, position)


class History:
    """The logs of sandboxes that have ended. The oldest are forgotten."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._ended: OrderedDict[str, Log] = OrderedDict()
        self._bytes = 0

    def close_log(self, log: Log, cause: str) -> None:
        log.event(f"ended: {cause}")
        log.cause = cause
        self._journal.put_ended(log.sandbox_id, log.team_id, cause)
        self.keep(log)

    def keep(self, log: Log) -> None:
        self._ended[log.sandbox_id] = log
        self._bytes += min(log.end, LOG_BYTES)
        while len(self._ended) > MAX_ENDED or self._bytes > MAX_ENDED_LOG_BYTES:
            sandbox_id, oldest = self._ended.popitem(last=False)
            self._bytes -= min(oldest.end, LOG_BYTES)
            self._journal.forget_sandbox(sandbox_id)

    def find(self, sandbox_id: str, team_id: str) -> Log | None:
        log = self._ended.get(sandbox_id)
        return log if log and log.team_id == team_id else None

    def not_found(self, sandbox_id: str, team_id: str) -> SandboxNotFoundError:
        """Only the sandbox's own team learns the cause."""
        log = self.find(sandbox_id, team_id)
        return SandboxNotFoundError(sandbox_id, log.cause if log else None)
