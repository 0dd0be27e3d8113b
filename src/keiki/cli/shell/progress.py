"""A line on a terminal's standard error, for work that turns out to be long."""

import sys
import threading
import time
from typing import Self

from keiki.cli.shell.text import size

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


class Progress:
    def __init__(self, doing: str) -> None:
        self.total: int | None = None
        self._doing = doing
        self._bytes = 0
        self._done = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._painter.ident:
            self._painter.join()

    def count(self, chunk: bytes) -> bytes:
        self._bytes += len(chunk)
        return chunk

    def _paint(self) -> None:
        start, width = time.monotonic(), 0
        while not self._done.wait(_REDRAW_SECONDS if width else _QUIET_SECONDS):
            moved = f" {size(self._bytes)}" if self._bytes else ""
            whole = f" of {size(self.total)}" if self._bytes and self.total else ""
            line = f"{self._doing}...{moved}{whole} ({time.monotonic() - start:.1f} s)"
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=sys.stderr, flush=True)
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
