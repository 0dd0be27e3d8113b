"""One epoll loop that runs callbacks and coroutines. It wakes only when it has work.

asyncio would more than double the memory that every copy of a sandbox has to restore.
"""

from __future__ import annotations

import select
import sys
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Generator

    Callback = Callable[[], object]

_NEVER = float("inf")
_LONGEST_WAIT = 86400.0

_epoll = select.epoll()
_readers: dict[int, Callback] = {}
_writers: dict[int, Callback] = {}
_ready: list[Callback] = []


def on_readable(fd: int, callback: Callback | None) -> None:
    """Set or clear the callback. It may be called when there is nothing to read."""
    _subscribe(_readers, fd, callback)


def on_writable(fd: int, callback: Callback | None) -> None:
    _subscribe(_writers, fd, callback)


def _subscribe(table: dict[int, Callback], fd: int, callback: Callback | None) -> None:
    before = _interest(fd)
    if callback is None:
        table.pop(fd, None)
    else:
        table[fd] = callback
    after = _interest(fd)
    if after == before:
        return
    if not before:
        _epoll.register(fd, after)
    elif after:
        _epoll.modify(fd, after)
    else:
        _epoll.unregister(fd)


def _interest(fd: int) -> int:
    return select.EPOLLIN * (fd in _readers) | select.EPOLLOUT * (fd in _writers)


class Timer:
    """Counts on the guest's monotonic clock, so it carries over into a fork."""

    _due: dict[Timer, float] = {}  # noqa: RUF012
    earliest = _NEVER

    def __init__(self, seconds: float, callback: Callback) -> None:
        self._callback = callback
        Timer._due[self] = due = monotonic() + seconds
        Timer.earliest = min(Timer.earliest, due)

    def cancel(self) -> None:
        if Timer._due.pop(self, None) == Timer.earliest:
            Timer.earliest = min(Timer._due.values(), default=_NEVER)

    @staticmethod
    def fire_due() -> None:
        now = monotonic()
        if now >= Timer.earliest:
            for timer in [timer for timer, due in Timer._due.items() if due <= now]:
                if timer in Timer._due:
                    timer.cancel()
                    _guarded(timer._callback)


class Event:
    """Awaiting it sleeps until the next `notify`."""

    def __init__(self) -> None:
        self.waiters: dict[Task, None] = {}

    def __await__(self) -> Generator[Event, None, None]:
        yield self

    def notify(self) -> None:
        _ready.extend(task.step for task in self.waiters)
        self.waiters.clear()


class Pacer:
    """Awaited in each turn of a long job, it lets everything else run every few milliseconds."""

    def __init__(self) -> None:
        self._since = monotonic()

    def __await__(self) -> Generator[None, None, None]:
        if monotonic() - self._since > 0.002:
            yield None
            self._since = monotonic()


class Task:
    """Runs a coroutine from the first `step` on."""

    def __init__(self, coroutine: Coroutine[Event | None, None, None]) -> None:
        self._coroutine = coroutine
        self._event: Event | None = None
        self.done = False

    def step(self) -> None:
        if self.done:
            return
        try:
            self._event = self._coroutine.send(None)
        except StopIteration:
            self.done = True
            return
        if self._event is None:
            _ready.append(self.step)
        else:
            self._event.waiters[self] = None

    def cancel(self) -> None:
        self.done = True
        if self._event is not None:
            self._event.waiters.pop(self, None)
        self._coroutine.close()


def _guarded(callback: Callback) -> None:
    # The sandbox ends with its PID 1, so no single failure may end the loop.
    try:
        callback()
    except Exception as error:
        print(f"{callback!r} failed: {error!r}", file=sys.stderr)


def run() -> None:
    while True:
        if _ready:
            wait = 0.0
        elif Timer.earliest == _NEVER:
            wait = -1.0
        else:
            wait = min(max(Timer.earliest - monotonic(), 0), _LONGEST_WAIT)
        for fd, events in _epoll.poll(wait, 32):
            if events & ~select.EPOLLOUT and fd in _readers:
                _guarded(_readers[fd])
            if events & ~select.EPOLLIN and fd in _writers:
                _guarded(_writers[fd])
        Timer.fire_due()
        callbacks = _ready.copy()
        _ready.clear()
        for callback in callbacks:
            _guarded(callback)
