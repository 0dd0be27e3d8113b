"""The commands that the daemon starts: their input, output, deadlines and results."""

from __future__ import annotations

import os
from time import monotonic

from keiki.guest import loop
from keiki.guest.output import OutputBuffer
from keiki.guest.protocol import Refusal
from keiki.guest.session import Pages
from keiki.guest.spawn import SIGKILL, resize, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from keiki.guest.identity import Sandbox
    from keiki.guest.session import Call
    from keiki.guest.spawn import Child

_LINGER = 2.0
"""How long a command's end waits for children that it left holding its pipes."""
_DYING = 5.0
"""How long a SIGKILL waits for its effect."""
_RESULT_SECONDS = 30.0
_MAX_RESULTS = 1024
_MAX_RESULT_BYTES = 32 << 20


class Process:
    def __init__(
        self, table: Processes, child: Child, info: dict[str, Any], is_terminal: bool
    ) -> None:
        self._table = table
        self.child = child
        self.info = info
        self.is_terminal = is_terminal
        self.output = OutputBuffer()
        self.changed = loop.Event()
        self.exit: dict[str, Any] | None = None
        self.exit_delivered = False
        self._timer: loop.Timer | None = None
        self._timed_out = False
        self._writers: list[object] = []
        self._input_changed = loop.Event()
        child.on_output = self._collect
        child.on_exit = self._linger
        child.read_output(True)

    def limit_time(self, seconds: float) -> None:
        self._timer = loop.Timer(seconds, self._time_out)

    def _time_out(self) -> None:
        self._timed_out = True
        self.child.signal(SIGKILL)

    async def wait_until_dead(self) -> None:
        deadline, timer = monotonic() + _DYING, loop.Timer(_DYING, self.changed.notify)
        try:
            while self.child.running and monotonic() < deadline:
                await self.changed
        finally:
            timer.cancel()

    def _collect(self, channel: int, data: bytes) -> None:
        if data:
            self.child.widen_if_full(channel, len(data))
            self.output.append(channel, data)
            self.regulate()
            self.changed.notify()
        elif not self.child.outputs and not self.child.running:
            self._finish()

    def regulate(self) -> None:
        self.child.read_output(self.exit is not None or self.output.has_room)

    def _linger(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.changed.notify()
        self.child.drain()
        if self.child.outputs and not self.is_terminal:
            self._timer = loop.Timer(_LINGER, self._stop_lingering)
        else:
            self._finish()

    def _stop_lingering(self) -> None:
        self.child.drain()
        self._finish()

    def _finish(self) -> None:
        if self.exit is not None:
            return
        if self._timer:
            self._timer.cancel()
        self.exit = self.child.result(self._timed_out)
        # What is left behind may go on writing. Closing its pipes would kill it.
        self.child.on_output = self.child.on_exit = self._timer = None
        self.regulate()
        self._close_input()
        self.changed.notify()
        self._table.retire(self)

    async def write(self, data: bytes, close: bool) -> None:
        turn = object()
        self._writers.append(turn)
        try:
            while self._writers[0] is not turn:
                await self._input_changed
            await self._write(memoryview(data))
            if close:
                self._close_input()
        finally:
            self._writers.remove(turn)
            self._input_changed.notify()

    async def _write(self, data: memoryview) -> None:
        while data:
            fd = self.child.input_fd
            if fd is None:
                raise Refusal("input_closed", f"Process {self.child.pid} has no open stdin")
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:
                loop.on_writable(fd, self._input_has_room)
                await self._input_changed
            except OSError:
                self._close_input()

    def _input_has_room(self) -> None:
        if self.child.input_fd is not None:
            loop.on_writable(self.child.input_fd, None)
        self._input_changed.notify()

    def _close_input(self) -> None:
        if self.child.input_fd is not None:
            self._input_has_room()
            os.close(self.child.input_fd)
            self.child.input_fd = None


class Subscription:
    def __init__(self, table: Processes, process: Process, call: Call) -> None:
        self._table = table
        self._process = process
        self.opening = {
            "pid": process.child.pid,
            "offset": process.output.join(self),
            "exit_delivered": process.exit_delivered,
        }
        process.regulate()
        call.keep(self)

    async def next(self, call: Call, offset: int) -> object:
        """The records from `offset`, which confirms those before it, and the exit if it follows."""
        process = self._process
        process.output.confirm(self, offset)
        process.regulate()
        while not (records := process.output.read(self)) and process.exit is None:
            await process.changed
        call.reply_body = records
        return process.exit if offset + sum(map(len, records)) == process.output.end else None

    def close(self, offset: int | None = None, finished: bool = False, kill: bool = False) -> None:
        process = self._process
        if offset is not None:
            process.output.confirm(self, offset)
        process.output.leave(self)
        process.regulate()
        process.exit_delivered |= finished
        if kill:
            process.child.signal(SIGKILL)
        if process.exit is not None:
            self._table.recount(process)


class Processes:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._active: dict[int, Process] = {}
        self._ended: dict[int, tuple[Process, float]] = {}
        """Oldest first, each with the time when it ended."""
        self._sizes: dict[int, int] = {}
        self._ended_bytes = 0

    async def start(
        self,
        call: Call,
        argv: list[str],
        env: dict[str, str],
        cwd: str | None,
        user: str | None,
        stdin: bool,
        terminal: dict[str, int] | None,
        tag: str | None,
        timeout: float | None,
    ) -> object:
        account = self._sandbox.account(user)
        folder = self._sandbox.resolve(cwd, account)
        if not cwd and not os.path.isdir(folder):
            folder = "/"  # System accounts often have no home.
        variables = self._sandbox.environment(account) | env
        child = spawn(argv, variables, folder, account, stdin=stdin, terminal=terminal)
        info = {"pid": child.pid, "argv": argv, "env": env, "cwd": cwd, "tag": tag}
        self._active[child.pid] = process = Process(self, child, info, terminal is not None)
        self._forget(child.pid)
        if timeout is not None:
            process.limit_time(timeout)
        return Subscription(self, process, call).opening

    async def attach(self, call: Call, process: int | str) -> object:
        return Subscription(self, self._find(process, ended=True), call).opening

    async def wait(self, call: Call, process: int) -> object:
        found = self._find(process, ended=True)
        while found.exit is None:
            await found.changed
        return found.exit

    async def list(self, call: Call) -> object:
        infos = [process.info for process in self._active.values() if process.child.running]
        return await Pages(iter(infos)).open(call)

    async def input(self, call: Call, process: int | str, close: bool) -> None:
        found = self._find(process)
        if close and found.is_terminal:
            raise Refusal("invalid", "A terminal has no stdin to close. Send it Ctrl-D (0x04)")
        await found.write(call.body, close)

    async def signal(self, call: Call, process: int | str, number: int, group: bool) -> None:
        if not 0 <= number <= 64:
            raise Refusal("invalid", f"There is no signal {number}")
        found = self._find(process)
        found.child.signal(number, group)
        if number == SIGKILL:  # So that the caller's next command finds its PID and ports free.
            await found.wait_until_dead()

    async def resize(self, call: Call, process: int | str, cols: int, rows: int) -> None:
        found = self._find(process)
        if not found.is_terminal or found.child.input_fd is None:
            raise Refusal("invalid", f"Process {found.child.pid} has no terminal")
        resize(found.child.input_fd, cols, rows)

    def _find(self, selector: int | str, ended: bool = False) -> Process:
        if isinstance(selector, str):
            known = [*(process for process, _ in self._ended.values()), *self._active.values()]
            tagged = (each for each in reversed(known) if each.info["tag"] == selector)
            pids = [each.child.pid for each in tagged]
        else:
            pids = [selector]
        for pid in pids:
            if (process := self._active.get(pid)) and (ended or process.child.running):
                return process
            if ended and pid in self._ended and not self._expired(pid):
                return self._ended[pid][0]
        name = "tag" if isinstance(selector, str) else "pid"
        raise Refusal("process_not_found", f"Process with {name} {selector} not found")

    def retire(self, process: Process) -> None:
        pid = process.child.pid
        if self._active.get(pid) is process:
            del self._active[pid]
            process.info = {"tag": process.info["tag"]}
            self._ended[pid] = process, monotonic()
            self.recount(process)

    def recount(self, process: Process) -> None:
        """Keep the results within their bounds. Expiry needs no timer, so none wakes the agent."""
        pid = process.child.pid
        if pid in self._ended and self._ended[pid][0] is process:
            size = len(process.output)
            self._ended_bytes += size - self._sizes.get(pid, 0)
            self._sizes[pid] = size
        while self._ended:
            oldest = next(iter(self._ended))
            fits = len(self._ended) <= _MAX_RESULTS and self._ended_bytes <= _MAX_RESULT_BYTES
            if fits and not self._expired(oldest):
                break
            self._forget(oldest)

    def _expired(self, pid: int) -> bool:
        process, ended = self._ended[pid]
        return process.exit_delivered and monotonic() - ended > _RESULT_SECONDS

    def _forget(self, pid: int) -> None:
        self._ended.pop(pid, None)
        self._ended_bytes -= self._sizes.pop(pid, 0)
