"""What a running build has said so far."""

import time
from collections import deque

from keiki.core.templates.records import Level, LogEntry

MAX_OUTPUT_BYTES = 4 << 20
MAX_LINE_BYTES = 8 << 10

_ENTRY_BYTES = 80
_TAIL_LINES = 30


class BuildLog:
    """Clients page by counting entries, so none is ever dropped: a flood is cut off instead."""

    def __init__(self) -> None:
        self.entries: list[LogEntry] = []
        self.step = "base"
        self._room = MAX_OUTPUT_BYTES
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._unfinished: dict[str, bytes] = {}

    def say(self, message: str, level: Level = "info") -> None:
        self.entries.append(LogEntry(time.time(), level, self.step, message))

    def output(self, source: str, data: bytes) -> None:
        """A piece of what a command prints. Each `source` makes lines of its own."""
        *lines, rest = (self._unfinished.pop(source, b"") + data).replace(b"\r", b"\n").split(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            lines.append(rest)
        elif rest:
            self._unfinished[source] = rest
        for line in lines if self._room > 0 else lines[-_TAIL_LINES:]:
            if line:
                self._line(line[:MAX_LINE_BYTES].decode(errors="replace"))

    def end_command(self) -> str:
        """The last lines that it printed."""
        for source in list(self._unfinished):
            self.output(source, b"\n")
        tail = "\n".join(self._tail)
        self._tail.clear()
        return tail

    def _line(self, text: str) -> None:
        self._tail.append(text)
        if self._room > 0:
            self.say(text)
            self._room -= len(text) + _ENTRY_BYTES
            if self._room <= 0:
                self.say(f"Output past {MAX_OUTPUT_BYTES >> 20} MiB is left out", "warn")
