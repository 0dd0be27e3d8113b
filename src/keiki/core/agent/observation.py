"""Tells an Observer of each byte and each exit once, however many streams carry them."""

import math
from dataclasses import dataclass

from keiki.core.agent import replies
from keiki.core.agent.connection import Connection
from keiki.core.agent.types import Exit, Observer, Output
from keiki.errors import KeikiError


@dataclass
class Observation:
    """One process, from its first stream until its last has closed and its exit is known."""

    connection: Connection
    observer: Observer
    registry: dict[int, "Observation"]
    pid: int
    exit_reported: bool = False
    _offset: int = 0
    _streams: int = 0
    _awaiting_exit: bool = False

    def stream_opened(self) -> None:
        self._streams += 1

    def output(self, output: Output, end: int) -> None:
        if end > self._offset:
            self._offset = end
            self.observer.output(self.pid, output)

    def exited(self, exit: Exit) -> None:
        if not self.exit_reported:
            self.exit_reported = True
            self.observer.exited(self.pid, exit)

    def stream_closed(self, finished: bool) -> None:
        self._streams -= 1
        if self._streams:
            return
        if not self.exit_reported:
            self._await_exit()
        elif finished:
            self._forget()

    def _await_exit(self) -> None:
        if self._awaiting_exit:
            return
        self._awaiting_exit = True
        try:
            call = self.connection.send("process.wait", {"process": self.pid}, extra_time=math.inf)
        except KeikiError:
            self._forget()
            return

        def report() -> None:
            try:
                self.exited(call.parse(replies.EXIT))
            except KeikiError:
                self._forget()

        call.on_settled = report

    def _forget(self) -> None:
        if self.registry.get(self.pid) is self:
            del self.registry[self.pid]
