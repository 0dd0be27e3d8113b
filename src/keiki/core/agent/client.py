"""The daemon's side of one sandbox's agent."""

import asyncio
import hashlib
import logging
import math
import socket
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from keiki.core.agent import replies
from keiki.core.agent.connection import Connection
from keiki.core.agent.errors import AgentError
from keiki.core.agent.observation import Observation
from keiki.core.agent.streams import Download, ProcessStream, Watch
from keiki.core.agent.transfers import collect, upload
from keiki.core.agent.types import (
    Command,
    Completed,
    Entry,
    Exit,
    FileEvent,
    Identity,
    Observer,
    Output,
    ProcessInfo,
    Selector,
    ServiceLogRecord,
    ServiceLogs,
    ServiceSpec,
    ServiceStatus,
    TerminalSize,
    Unpacked,
)
from keiki.errors import KeikiError
from keiki.guest.protocol import CHUNK, MAX_HEAD, VERSION
from keiki.network.guest import GATEWAY_IP

Result = TypeVar("Result")

log = logging.getLogger(__name__)

_WHOLE_TREE = 600.0
"""Seconds for a call that visits every file under a folder."""
_KEPT_BY_RUN = 1 << 20
_MAX_OBSERVED = 8192
_NOTICE_SECONDS = 5
"""How far apart the engine and the agent may see one kill."""


class Agent:
    """One per machine. Call `adopt` first and `close` last.

    Any call may raise AgentError, or the error given to `close`. Paths that are relative or start
    with `~` resolve against the home of `user`, and an empty one is the sandbox's workdir. `user`
    defaults to the sandbox's. File calls have root's rights, and `user` owns what they create.
    """

    def __init__(
        self,
        connect: Callable[[], socket.socket],
        observer: Observer | None = None,
        oom_kills: Callable[[], Iterable[float]] = tuple,
        *,
        patience: float = 30,
    ) -> None:
        """`oom_kills` is the machine's. `patience` is how many seconds the agent has to answer."""
        self._connection = Connection(connect, patience)
        self._observer = observer
        self._oom_kills = oom_kills
        self._observations: dict[int, Observation] = {}
        self._input_turns: WeakValueDictionary[Selector, asyncio.Lock] = WeakValueDictionary()
        self._has_service = asyncio.Event()
        self._first_service_seq = 0

    async def adopt(self, identity: Identity) -> int:
        """Take over the agent, and return its protocol version.

        Drops the streams and uploads of any earlier client. An ID that the agent does not have
        already is written to the guest's files, and starts /etc/keiki/on-fork.
        """
        arguments = {
            "identity": {
                "version": 1,
                "sandbox_id": identity.sandbox_id,
                "forked_from": identity.forked_from,
                "snapshot_id": identity.snapshot_id,
                "index": identity.index,
                "generation": identity.generation,
            },
            "hostname": identity.hostname,
            # Derived from the ID, so that it survives a boot from files only.
            "machine_id": hashlib.sha256(identity.sandbox_id.encode()).hexdigest()[:32],
            "fork_id": identity.fork_id,
            "env": dict(identity.env),
            "user": identity.user,
            "workdir": identity.workdir,
            "nameserver": GATEWAY_IP,
        }
        adopted = await self._call("adopt", replies.ADOPTED, **arguments)
        if adopted.version != VERSION:
            error = AgentError(
                f"The sandbox's agent speaks protocol {adopted.version}, not {VERSION}",
                hint="Use the version of Keiki that made the snapshot.",
            )
            self.close(error)
            raise error
        for problem in adopted.problems:
            log.info("Sandbox %s: %.200r", identity.sandbox_id, problem)
        if adopted.service_seq is not None:
            self._first_service_seq = adopted.service_seq
            self._has_service.set()
        if adopted.trusted != _digest(identity.certificates):
            await self.trust(identity.certificates)
        return adopted.version

    async def trust(self, certificates: str) -> None:
        """Replace the authorities that an earlier call added. Running programs keep their own."""
        arguments = {"certificates": certificates, "digest": _digest(certificates)}
        for problem in await self._call("trust", replies.PROBLEMS, **arguments):
            log.info("A sandbox's agent: %.200r", problem)

    def detached(self) -> AbstractAsyncContextManager[None]:
        """Run the block with no connection open. Calls wait, and streams go on afterwards.

        Raises AgentTimeoutError, without running the block, if the agent is stuck. If the machine
        ends within the block, call `close` there. Leaving the block never raises.
        """
        return self._connection.detached()

    def suspend(self) -> None:
        """Call within `detached` when the machine has ended. Calls wait for `resume` or `close`."""
        self._connection.suspend()

    def resume(
        self, connect: Callable[[], socket.socket], oom_kills: Callable[[], Iterable[float]]
    ) -> None:
        """Go on in a restore of the checkpoint that the machine ended in."""
        self._oom_kills = oom_kills
        self._connection.resume(connect)

    @property
    def is_suspended(self) -> bool:
        return self._connection.is_suspended

    def close(self, error: KeikiError) -> None:
        """Fail every open and later call and stream with `error`. The first error stays."""
        self._connection.close(error)

    @property
    def open_calls(self) -> int:
        return self._connection.open_calls

    async def ping(self) -> None:
        await self._call("ping", replies.NOTHING)

    # Processes

    async def start(self, command: Command) -> ProcessStream:
        """Start a command, subscribed from its first byte. Closing the stream leaves it running."""
        arguments = {
            "argv": list(command.argv),
            "env": dict(command.env),
            "cwd": command.cwd,
            "user": command.user,
            "stdin": command.stdin,
            "terminal": command.terminal and vars(command.terminal),
            "tag": command.tag,
            "timeout": command.timeout,
        }
        call = self._connection.send("process.start", arguments)
        try:
            subscribed = await call.result(replies.SUBSCRIBED)
        except asyncio.CancelledError:
            self._connection.release(call, kill=command.kill_on_close)
            raise
        self._observations.pop(subscribed.pid, None)
        if self._observer:
            self._observer.started(subscribed.pid, command)
        return ProcessStream(
            self._connection,
            call,
            subscribed,
            self._observe(subscribed),
            self._explained,
            timeout=command.timeout,
            kill_on_close=command.kill_on_close,
        )

    async def run(self, command: Command) -> Completed:
        """Run a command to its end, keeping the last MiB of each output. Cancelling kills it."""
        stdout, stderr = bytearray(), bytearray()
        async with await self.start(replace(command, kill_on_close=True)) as stream:
            while isinstance(event := await anext(stream), Output):
                kept = stderr if event.channel == "stderr" else stdout
                kept += event.data
                del kept[:-_KEPT_BY_RUN]
        return Completed(event, bytes(stdout), bytes(stderr))

    async def attach(self, process: Selector) -> ProcessStream:
        """Get the output that no stream has had yet, then the exit, even after it ended."""
        call = self._connection.send("process.attach", {"process": process})
        subscribed = await self._connection.finish(call, replies.SUBSCRIBED)
        return ProcessStream(
            self._connection, call, subscribed, self._observe(subscribed), self._explained
        )

    async def list_processes(self) -> list[ProcessInfo]:
        """The commands that are still running."""
        return await collect(self._connection, "process.list", {}, replies.PROCESSES)

    async def send_input(self, process: Selector, data: bytes) -> None:
        """Write to stdin or the terminal, in call order. Waits while the process is not reading."""
        await self._input(process, data, close=False)

    async def close_stdin(self, process: Selector) -> None:
        """Send end of file after the input so far. InvalidError for a terminal."""
        await self._input(process, b"", close=True)

    async def signal(self, process: Selector, number: int, *, group: bool = True) -> None:
        """Signal a running command and, by default, the rest of its process group."""
        await self._call(
            "process.signal", replies.NOTHING, process=process, number=number, group=group
        )

    async def resize(self, process: Selector, size: TerminalSize) -> None:
        await self._call("process.resize", replies.NOTHING, process=process, **vars(size))

    # Files

    async def read_file(
        self, path: str, *, user: str | None = None, offset: int = 0, limit: int | None = None
    ) -> Download:
        """Open a file and stream at most `limit` bytes of it from `offset`."""
        arguments = {"path": path, "user": user, "offset": offset, "limit": limit}
        call = self._connection.send("file.read", arguments, head_limit=MAX_HEAD)
        opened = await self._connection.finish(call, replies.OPENED)
        return Download(self._connection, call, opened, limit)

    async def write_file(
        self,
        path: str,
        data: bytes | AsyncIterable[bytes],
        *,
        user: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Entry:
        """Make parents and write the file, replacing its metadata.

        If `data` raises or the call is cancelled, the path keeps what it had.
        """
        arguments = {"path": path, "user": user, "metadata": dict(metadata or {})}
        return await upload(self._connection, "file.write", arguments, data, replies.ENTRY)

    async def unpack_tar(
        self, path: str, data: bytes | AsyncIterable[bytes], *, user: str | None = None
    ) -> Unpacked:
        """Unpack a plain tar into a folder. A bad or escaping entry raises InvalidError."""
        arguments = {"path": path, "user": user}
        return await upload(self._connection, "file.unpack", arguments, data, replies.UNPACKED)

    async def stat(self, path: str, *, user: str | None = None) -> Entry:
        return await self._call("file.stat", replies.ENTRY, path=path, user=user)

    async def list_dir(self, path: str, *, user: str | None = None, depth: int = 1) -> list[Entry]:
        """Entries by name, each folder followed by its own down to `depth`."""
        arguments = {"path": path, "user": user, "depth": depth}
        return await collect(self._connection, "file.list", arguments, replies.ENTRIES)

    async def make_dir(self, path: str, *, user: str | None = None) -> Entry:
        """Make a folder and its parents. PathExistsError if it is there."""
        return await self._call("file.make_dir", replies.ENTRY, path=path, user=user)

    async def move(self, source: str, destination: str, *, user: str | None = None) -> Entry:
        """Rename, making the destination's parents."""
        return await self._call(
            "file.move", replies.ENTRY, source=source, destination=destination, user=user
        )

    async def remove(self, path: str, *, user: str | None = None) -> None:
        """Remove a file or a whole tree. A missing path is fine."""
        await self._call("file.remove", replies.NOTHING, _WHOLE_TREE, path=path, user=user)

    async def watch(
        self, path: str, *, user: str | None = None, recursive: bool = False, entries: bool = False
    ) -> Watch:
        """Return once the folder is watched. With `entries`, events carry the file's facts."""
        arguments = {"path": path, "user": user, "recursive": recursive, "entries": entries}
        call = self._connection.send("watch.stream", arguments, extra_time=_WHOLE_TREE)
        await self._connection.finish(call, replies.NOTHING)
        return Watch(self._connection, call)

    async def create_watcher(
        self, path: str, *, user: str | None = None, recursive: bool = False, entries: bool = False
    ) -> str:
        """As `watch`, but the agent keeps the events, and forks inherit it. Returns its ID."""
        arguments = {"path": path, "user": user, "recursive": recursive, "entries": entries}
        return await self._call("watch.create", replies.TEXT, _WHOLE_TREE, **arguments)

    async def poll_watcher(self, watcher_id: str) -> list[FileEvent]:
        """The events since the last poll."""
        arguments = {"watcher_id": watcher_id}
        return await collect(self._connection, "watch.poll", arguments, replies.EVENT_PAGE)

    async def remove_watcher(self, watcher_id: str) -> None:
        await self._call("watch.delete", replies.NOTHING, watcher_id=watcher_id)

    # The supervised service

    async def configure_service(self, spec: ServiceSpec) -> ServiceStatus:
        """Set the spec. An active service is relaunched, and any other is left stopped."""
        fields = vars(spec) | {"argv": list(spec.argv), "env": dict(spec.env)}
        status = await self._service("configure", spec=fields)
        self._has_service.set()
        return status

    async def wait_for_service(self) -> int:
        """Wait until there is a service. Returns the first log record that was not inherited."""
        async with self._connection.until_closed():
            await self._has_service.wait()
        return self._first_service_seq

    async def service_status(self) -> ServiceStatus:
        return await self._service("status")

    async def start_service(self) -> ServiceStatus:
        """Does nothing if it runs. A launch that fails gives the state `failed`."""
        return await self._service("start", restart=False)

    async def restart_service(self) -> ServiceStatus:
        return await self._service("start", restart=True)

    async def stop_service(self, grace: float | None = None) -> ServiceStatus:
        """Signal it and return at once, usually with the state `stopping`."""
        return await self._service("stop", grace=grace)

    async def service_logs(
        self, from_seq: int = 0, max_bytes: int = 256 << 10, *, wait: bool = False
    ) -> ServiceLogs:
        """At most 1 MiB of records. With `wait`, return only once there is one."""
        arguments = {"from_seq": from_seq, "max_bytes": max_bytes, "wait": wait}
        call = self._connection.send(
            "service.logs", arguments, extra_time=math.inf if wait else 0, head_limit=MAX_HEAD
        )
        page = await self._connection.finish(call, replies.LOG_PAGE)
        records, position = [], 0
        for seq, (channel, unix_ms, size) in enumerate(
            page.records, page.next_seq - len(page.records)
        ):
            data = call.body[position : position + size]
            records.append(ServiceLogRecord(seq, channel, unix_ms, data))
            position += size
        if position != len(call.body) or (wait and not records):
            raise self._connection.reject("the service's log is malformed")
        return ServiceLogs(
            records, page.first_seq, page.next_seq, page.dropped_records, page.dropped_bytes
        )

    async def _call(
        self,
        operation: str,
        shape: TypeAdapter[Result],
        extra_time: float = 0,
        /,
        **arguments: object,
    ) -> Result:
        call = self._connection.send(
            operation, arguments, extra_time=extra_time, head_limit=MAX_HEAD
        )
        return await self._connection.finish(call, shape)

    async def _service(self, operation: str, /, **arguments: object) -> ServiceStatus:
        status = await self._call(f"service.{operation}", replies.SERVICE_STATUS, **arguments)
        return replace(status, last_exit=status.last_exit and self._explained(status.last_exit))

    def _explained(self, exit: Exit) -> Exit:
        if (when := exit.killed_at) is None:
            return exit
        earliest = when - min(exit.duration_ms / 1000, _NOTICE_SECONDS)
        at_limit = any(earliest <= kill <= when + _NOTICE_SECONDS for kill in self._oom_kills())
        return replace(exit, oom_killed=at_limit)

    async def _input(self, process: Selector, data: bytes, close: bool) -> None:
        # One chunk at a time, so that input for a process that is not reading waits here.
        async with self._input_turns.setdefault(process, asyncio.Lock()):
            for start in range(0, len(data) or 1, CHUNK):
                call = self._connection.send(
                    "process.input",
                    {"process": process, "close": close},
                    data[start : start + CHUNK],
                    extra_time=math.inf,
                )
                await self._connection.finish(call, replies.NOTHING)

    def _observe(self, subscribed: replies.Subscribed) -> Observation | None:
        if self._observer is None:
            return None
        known, pid = self._observations, subscribed.pid
        if pid not in known:
            if len(known) >= _MAX_OBSERVED:
                del known[next(iter(known))]
            known[pid] = Observation(
                self._connection, self._observer, known, pid, subscribed.exit_delivered
            )
        return known[pid]


@lru_cache(maxsize=8)
def _digest(certificates: str) -> str:
    return certificates and hashlib.sha256(certificates.encode()).hexdigest()
