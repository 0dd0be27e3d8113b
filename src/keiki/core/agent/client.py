"""The daemon's side of one sandbox's agent."""

import socket
from collections.abc import AsyncIterable, Callable, Mapping
from contextlib import AbstractAsyncContextManager

from keiki.core.agent.streams import Download, ProcessStream, Watch
from keiki.core.agent.types import (
    Command,
    Completed,
    Entry,
    FileEvent,
    Identity,
    Observer,
    ProcessInfo,
    Selector,
    ServiceLogs,
    ServiceSpec,
    ServiceStatus,
    TerminalSize,
    Unpacked,
)
from keiki.errors import KeikiError


class Agent:
    """One per machine. Call `adopt` first and `close` last.

    Any call may raise AgentError, or the error given to `close`. Paths that are relative or start
    with `~` resolve against the home of `user`, and an empty one is the sandbox's workdir. `user`
    defaults to the sandbox's. File calls have root's rights, and `user` owns what they create.
    """

    def __init__(
        self, connect: Callable[[], socket.socket], observer: Observer | None = None
    ) -> None:
        raise NotImplementedError

    async def adopt(self, identity: Identity) -> int:
        """Take over the agent, and return its protocol version.

        Drops the streams and uploads of any earlier client. An ID that the agent does not have
        already is written to the guest's files, and starts /etc/keiki/on-fork.
        """
        raise NotImplementedError

    def detached(self) -> AbstractAsyncContextManager[None]:
        """Run the block with no connection open. Calls wait, and streams go on afterwards.

        Raises AgentTimeoutError, without running the block, if the agent is stuck. If the machine
        ends within the block, call `close` there. Leaving the block never raises.
        """
        raise NotImplementedError

    def close(self, error: KeikiError) -> None:
        """Fail every open and later call and stream with `error`. The first error stays."""
        raise NotImplementedError

    async def ping(self) -> None:
        raise NotImplementedError

    # Processes

    async def start(self, command: Command) -> ProcessStream:
        """Start a command, subscribed from its first byte. Closing the stream leaves it running."""
        raise NotImplementedError

    async def run(self, command: Command) -> Completed:
        """Run a command to its end, keeping the last MiB of each output. Cancelling kills it."""
        raise NotImplementedError

    async def attach(self, process: Selector) -> ProcessStream:
        """Get the output that no stream has had yet, then the exit, which is kept for 30 s."""
        raise NotImplementedError

    async def list_processes(self) -> list[ProcessInfo]:
        """The commands that are still running."""
        raise NotImplementedError

    async def send_input(self, process: Selector, data: bytes) -> None:
        """Write to stdin or the terminal, in call order. Waits while the process is not reading."""
        raise NotImplementedError

    async def close_stdin(self, process: Selector) -> None:
        """Send end of file after the input so far. InvalidError for a terminal."""
        raise NotImplementedError

    async def signal(self, process: Selector, number: int, *, group: bool = True) -> None:
        """Signal a running command and, by default, the rest of its process group."""
        raise NotImplementedError

    async def resize(self, process: Selector, size: TerminalSize) -> None:
        raise NotImplementedError

    # Files

    async def read_file(
        self, path: str, *, user: str | None = None, offset: int = 0, limit: int | None = None
    ) -> Download:
        """Open a file and stream at most `limit` bytes of it from `offset`."""
        raise NotImplementedError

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
        raise NotImplementedError

    async def unpack_tar(
        self, path: str, data: bytes | AsyncIterable[bytes], *, user: str | None = None
    ) -> Unpacked:
        """Unpack a plain tar into a folder. A bad or escaping entry raises InvalidError."""
        raise NotImplementedError

    async def stat(self, path: str, *, user: str | None = None) -> Entry:
        raise NotImplementedError

    async def list_dir(self, path: str, *, user: str | None = None, depth: int = 1) -> list[Entry]:
        """Entries by name, each folder followed by its own down to `depth`."""
        raise NotImplementedError

    async def make_dir(self, path: str, *, user: str | None = None) -> Entry:
        """Make a folder and its parents. PathExistsError if it is there."""
        raise NotImplementedError

    async def move(self, source: str, destination: str, *, user: str | None = None) -> Entry:
        """Rename, making the destination's parents."""
        raise NotImplementedError

    async def remove(self, path: str, *, user: str | None = None) -> None:
        """Remove a file or a whole tree. A missing path is fine."""
        raise NotImplementedError

    async def watch(
        self, path: str, *, user: str | None = None, recursive: bool = False, entries: bool = False
    ) -> Watch:
        """Return once the folder is watched. With `entries`, events carry the file's facts."""
        raise NotImplementedError

    async def create_watcher(
        self, path: str, *, user: str | None = None, recursive: bool = False, entries: bool = False
    ) -> str:
        """As `watch`, but the agent keeps the events, and forks inherit it. Returns its ID."""
        raise NotImplementedError

    async def poll_watcher(self, watcher_id: str) -> list[FileEvent]:
        """The events since the last poll."""
        raise NotImplementedError

    async def remove_watcher(self, watcher_id: str) -> None:
        raise NotImplementedError

    # The supervised service

    async def configure_service(self, spec: ServiceSpec) -> ServiceStatus:
        """Set the spec. An active service is relaunched, and any other is left stopped."""
        raise NotImplementedError

    async def service_status(self) -> ServiceStatus:
        raise NotImplementedError

    async def start_service(self) -> ServiceStatus:
        """Does nothing if it runs. A launch that fails gives the state `failed`."""
        raise NotImplementedError

    async def restart_service(self) -> ServiceStatus:
        raise NotImplementedError

    async def stop_service(self, grace: float | None = None) -> ServiceStatus:
        """Signal it and return at once, usually with the state `stopping`."""
        raise NotImplementedError

    async def service_logs(
        self, from_seq: int = 0, max_bytes: int = 256 << 10, *, wait: bool = False
    ) -> ServiceLogs:
        """At most 1 MiB of records. With `wait`, return only once there is one."""
        raise NotImplementedError
