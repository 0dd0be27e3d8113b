"""The sandbox's one supervised service. It lives here so that it forks with the sandbox."""

from __future__ import annotations

from time import monotonic, time_ns

from keiki.guest import loop
from keiki.guest.accounts import Account, read_small
from keiki.guest.entries import make_folders
from keiki.guest.identity import DEFAULT_PATH
from keiki.guest.protocol import CHANNELS, MAX_BODY, Refusal
from keiki.guest.session import explain
from keiki.guest.spawn import SIGKILL, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from keiki.guest.identity import Sandbox
    from keiki.guest.session import Call
    from keiki.guest.spawn import Child

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 60.0
_STABLE_MS = 10_000
_MAX_LOG_BYTES = 16 << 20
_MAX_LOG_RECORDS = 65536
_MAX_RECORDS_READ = 8192


def _now_ms() -> int:
    return time_ns() // 1_000_000


class LogRing:
    """The newest output. Sequence numbers are dense, so a reader can tell what it missed."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[int, int, bytes]] = {}
        self.first_seq = self.next_seq = 0
        self.grown = loop.Event()
        self.reset(0)

    def reset(self, capacity: int) -> None:
        self._records.clear()
        self._capacity = capacity
        self.first_seq = self.next_seq
        self._size = self.dropped_records = self.dropped_bytes = 0

    def append(self, channel: int, data: bytes) -> None:
        if not data:
            return
        kept = data[-self._capacity :]
        self.dropped_bytes += len(data) - len(kept)
        self._records[self.next_seq] = channel, _now_ms(), kept
        self.next_seq += 1
        self._size += len(kept)
        while self._size > self._capacity or len(self._records) > _MAX_LOG_RECORDS:
            size = len(self._records.pop(self.first_seq)[2])
            self.first_seq += 1
            self._size -= size
            self.dropped_records += 1
            self.dropped_bytes += size
        self.grown.notify()

    def read(self, from_seq: int, max_bytes: int) -> tuple[object, bytes]:
        """At least one record if there is one, so that a reader always gets on."""
        first = min(max(from_seq, self.first_seq), self.next_seq)
        records: list[object] = []
        body = bytearray()
        for seq in range(first, min(self.next_seq, first + _MAX_RECORDS_READ)):
            channel, unix_ms, data = self._records[seq]
            if records and len(body) + len(data) > min(max_bytes, MAX_BODY):
                break
            records.append([CHANNELS[channel], unix_ms, len(data)])
            body += data
        return {
            "records": records,
            "first_seq": self.first_seq,
            "next_seq": first + len(records),
            "dropped_records": self.dropped_records,
            "dropped_bytes": self.dropped_bytes,
        }, bytes(body)


class Service:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._log = LogRing()
        self._state = "idle"
        self._spec: dict[str, Any] = {}
        self._next_spec: dict[str, Any] | None = None
        """Takes over once the stop in progress is done."""
        self._relaunch = False
        self._child: Child | None = None
        self._timer: loop.Timer | None = None
        self._started_at_ms = self._restarts = self._retries = 0
        self._last: dict[str, object] = {
            "last_exit": None,
            "last_error": None,
            "last_exit_requested": False,
            "last_exit_at_ms": None,
        }

    @property
    def next_seq(self) -> int | None:
        return self._log.next_seq if self._spec else None

    async def configure(self, call: Call, spec: dict[str, Any]) -> object:
        if not spec["argv"] or not spec["argv"][0]:
            raise Refusal("invalid", "The service's command is empty")
        if not 0 < spec["log_buffer_bytes"] <= _MAX_LOG_BYTES:
            raise Refusal("invalid", "A service's log buffer holds 1 byte to 16 MiB")
        if not 0 < spec["stop_signal"] <= 64:
            raise Refusal("invalid", f"There is no signal {spec['stop_signal']}")
        if self._child:
            self._next_spec = spec
            if self._state == "running":
                self._stop(relaunch=True)
        else:
            self._install(spec)
            self._enter("stopped")
        return await self.status(call)

    async def start(self, call: Call, restart: bool) -> object:
        self._require_spec()
        if not self._child:
            self._launch_afresh()
        elif restart or self._state == "stopping":
            self._stop(relaunch=True)
        return await self.status(call)

    async def stop(self, call: Call, grace: float | None) -> object:
        if self._child:
            self._stop(relaunch=False, grace=grace)
        elif self._state == "backing_off":
            self._enter("stopped")
        return await self.status(call)

    async def status(self, call: Call) -> object:
        child = self._child
        memory = _memory_of(child.pid) if child else {}
        return {
            "state": self._state,
            "spec": self._spec or None,
            "pid": child.pid if child else None,
            "started_at_ms": self._started_at_ms if child else None,
            "uptime_ms": int((monotonic() - child.started) * 1000) if child else None,
            "restarts": self._restarts,
            **self._last,
            "rss_bytes": memory.get(b"VmRSS:"),
            "peak_rss_bytes": memory.get(b"VmHWM:"),
            "log_first_seq": self._log.first_seq,
            "log_next_seq": self._log.next_seq,
            "log_dropped_bytes": self._log.dropped_bytes,
        }

    async def logs(self, call: Call, from_seq: int, max_bytes: int, wait: bool) -> object:
        self._require_spec()
        while wait and self._log.next_seq <= max(from_seq, self._log.first_seq):
            await self._log.grown
        result, data = self._log.read(from_seq, max_bytes)
        call.reply_body = [data]
        return result

    def _require_spec(self) -> None:
        if not self._spec:
            raise Refusal("no_service", "No service is configured")

    def _install(self, spec: dict[str, Any]) -> None:
        self._spec, self._next_spec, self._restarts = spec, None, 0
        self._log.reset(spec["log_buffer_bytes"])

    def _enter(self, state: str, timer: loop.Timer | None = None) -> None:
        if self._timer:
            self._timer.cancel()
        self._state, self._timer = state, timer

    def _launch_afresh(self) -> None:
        self._restarts = self._retries = 0
        self._launch()

    def _launch_again(self) -> None:
        self._restarts += 1
        self._launch()

    def _launch(self) -> None:
        try:
            child = self._spawn()
        except (Refusal, OSError) as error:
            self._note_exit(None, explain(error)[1])
            self._apply_policy(failed=True, otherwise="failed")
            return
        child.on_output = self._log.append
        child.on_exit = self._exited
        child.read_output(True)
        self._child, self._started_at_ms = child, _now_ms()
        self._enter("running")

    def _spawn(self) -> Child:
        spec = self._spec
        account = Account(spec["user"] or "root")
        cwd = self._sandbox.resolve(spec["cwd"] or "/", account)
        if spec["env_exact"]:
            make_folders(cwd, account)
            base = {"PATH": DEFAULT_PATH, "HOME": account.home}
        else:
            base = self._sandbox.environment(account)
        return spawn(spec["argv"], base | spec["env"], cwd, account)

    def _stop(self, relaunch: bool, grace: float | None = None) -> None:
        self._relaunch = relaunch
        if self._state == "running" and (child := self._child):
            child.signal(self._spec["stop_signal"])
            seconds = grace or self._spec["stop_grace"]
            self._enter("stopping", loop.Timer(seconds, lambda: child.signal(SIGKILL)))

    def _exited(self) -> None:
        child, self._child = self._child, None
        assert child is not None
        child.drain()
        child.kill_leftovers()
        result = child.result()
        self._note_exit(result, None)
        if self._state != "stopping":
            if result["duration_ms"] >= _STABLE_MS:
                self._retries = 0
            self._apply_policy(failed=result["code"] != 0, otherwise="stopped")
            return
        if self._next_spec:
            self._install(self._next_spec)
        self._enter("stopped")
        if self._relaunch:
            self._launch_afresh()

    def _note_exit(self, result: object, error: str | None) -> None:
        self._last = {
            "last_exit": result,
            "last_error": error,
            "last_exit_requested": self._state == "stopping",
            "last_exit_at_ms": _now_ms(),
        }

    def _apply_policy(self, failed: bool, otherwise: str) -> None:
        policy = self._spec["restart"]
        if policy == "never" or (policy == "on-failure" and not failed):
            self._enter(otherwise)
        elif policy == "on-failure" and 0 < self._spec["max_retries"] <= self._retries:
            self._enter("failed")
        else:
            delay = min(_FIRST_BACKOFF * 2 ** min(self._retries, 16), _LONGEST_BACKOFF)
            self._retries += 1
            self._enter("backing_off", loop.Timer(delay, self._launch_again))


def _memory_of(pid: int) -> dict[bytes, int]:
    rows = (line.split() for line in read_small(f"/proc/{pid}/status").split(b"\n"))
    return {row[0]: int(row[1]) << 10 for row in rows if row[:1] in ([b"VmRSS:"], [b"VmHWM:"])}
