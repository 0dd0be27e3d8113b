"""Commands in a sandbox, with their input and output as bytes."""

import json
import struct
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from keiki.cli.shell.server import RefusedError, Server, route
from keiki.errors import KeikiError

_FRAME = struct.Struct(">BI")
_END_OF_STREAM = 2
_FRAMED = "application/connect+json"
_LEASE_SECONDS = 300
_RENEW_SECONDS = 60
# The API names a signal only by Linux's description of it.
_SIGNALS = (
    "hangup,interrupt,quit,illegal instruction,trace/breakpoint trap,aborted,bus error,"
    "floating point exception,killed,user defined signal 1,segmentation fault,"
    "user defined signal 2,broken pipe,alarm clock,terminated"
)
_SIGNAL_CODES = {f"signal: {name}": code for code, name in enumerate(_SIGNALS.split(","), 129)}


class Guest:
    """A sandbox, resumed if it was paused. `envd` sends requests to it."""

    def __init__(self, server: Server, sandbox_id: str, user: str | None) -> None:
        self._server = server
        self._path = route("/v2/sandboxes/{}/connect", sandbox_id)
        described = self._connect()
        headers = {
            "E2b-Sandbox-Id": described["sandboxID"],
            "X-Access-Token": described["envdAccessToken"],
            "Keepalive-Ping-Interval": str(_RENEW_SECONDS),
        }
        if user:
            headers["Authorization"] = f"Basic {b64encode(f'{user}:'.encode()).decode()}"
        self.user = user
        self.envd = server.with_headers(headers)

    def keep_alive(self) -> None:
        if time.monotonic() - self._renewed >= _RENEW_SECONDS:
            self._connect()

    def _connect(self) -> Any:
        self._renewed = time.monotonic()
        return self._server.call("POST", self._path, {"timeout": _LEASE_SECONDS})

    @contextmanager
    def start(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        timeout: int | None = None,
    ) -> Iterator["Process"]:
        """The command is killed if the block ends before it does."""
        config = {"cmd": argv[0], "args": argv[1:], "envs": env or {}, "cwd": cwd}
        pty = terminal and _pty(*terminal)
        message = json.dumps({"process": config, "stdin": stdin, "pty": pty}).encode()
        envd = self.envd.with_headers({"Connect-Timeout-Ms": str((timeout or 0) * 1000)})
        path = "/process.Process/Start"
        with envd.open("POST", path, _frame(message), content_type=_FRAMED) as reply:
            process = Process(self, (each["event"] for each in _messages(envd.chunks(reply))))
            try:
                yield process
            finally:
                if process.exit_code is None:
                    process.signal("SIGKILL")


class Process:
    def __init__(self, guest: Guest, events: Iterator[Any]) -> None:
        self._guest = guest
        self._events = events
        self._pid = next(events)["start"]["pid"]
        self.exit_code: int | None = None

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Pieces of `stdout`, `stderr` or `pty`. Afterwards `exit_code` is set."""
        for event in self._events:
            if "end" in event:
                self.exit_code = _exit_code(event["end"])
                return
            for channel, data in event.get("data", {}).items():
                yield channel, b64decode(data)
            self._guest.keep_alive()
        raise KeikiError("The command's output ended without its exit code.")

    def write(self, data: bytes) -> None:
        self._call("SendInput", input={"stdin": b64encode(data).decode()})
        self._guest.keep_alive()

    def write_all(self, chunks: Iterable[bytes]) -> None:
        """In one request, so that the server passes a chunk on while the next is made."""

        def frames() -> Iterator[bytes]:
            yield _frame(b'{"start":{"process":{"pid":%d}}}' % self._pid)
            for chunk in chunks:
                yield _frame(b'{"data":{"input":{"stdin":"%b"}}}' % b64encode(chunk))
                self._guest.keep_alive()

        envd, path = self._guest.envd, "/process.Process/StreamInput"
        with envd.open("POST", path, frames(), content_type=_FRAMED) as reply:
            list(_messages(envd.chunks(reply)))

    def close_stdin(self) -> None:
        self._call("CloseStdin")

    def resize(self, columns: int, rows: int) -> None:
        with suppress(KeikiError):  # It has just ended.
            self._call("Update", pty=_pty(columns, rows))

    def signal(self, name: str) -> None:
        with suppress(KeikiError):
            self._call("SendSignal", signal=f"SIGNAL_{name}")

    def _call(self, method: str, **fields: object) -> None:
        body = {"process": {"pid": self._pid}, **fields}
        self._guest.envd.call("POST", f"/process.Process/{method}", body)


def _exit_code(end: Any) -> int:
    """As a shell gives it: 128 plus the number of a fatal signal."""
    return int(end["exitCode"]) if end["exited"] else _SIGNAL_CODES.get(end["status"], 255)


def _pty(columns: int, rows: int) -> dict[str, object]:
    return {"size": {"cols": columns, "rows": rows}}


def _frame(message: bytes) -> bytes:
    return _FRAME.pack(0, len(message)) + message


def _messages(chunks: Iterator[bytes]) -> Iterator[Any]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= _FRAME.size:
            flags, length = _FRAME.unpack_from(pending)
            if len(pending) < (end := _FRAME.size + length):
                break
            message = json.loads(pending[_FRAME.size : end])
            del pending[:end]
            if flags != _END_OF_STREAM:
                yield message
            elif failure := message.get("error"):
                raise RefusedError(failure["code"], failure["message"])
