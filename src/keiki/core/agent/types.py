"""What goes to the agent and what comes back. Replies are checked against these types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Protocol

from pydantic import Field

Selector = int | str
"""A process, by its PID inside the sandbox or by its tag."""

Channel = Literal["stdout", "stderr", "pty"]

Count = Annotated[int, Field(ge=0, lt=2**63)]
Pid = Annotated[int, Field(gt=0, le=2**22)]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Who a sandbox is. It is readable inside the sandbox, so it must hold no key or token."""

    sandbox_id: str
    hostname: str
    fork_id: str
    """The text of /run/crucible/fork-id."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Every command's variables, E2B_SANDBOX_ID and the like included. Replaces the source's."""
    user: str = "root"
    workdir: str | None = None
    """Where commands start. None means the home of the command's user."""
    forked_from: str | None = None
    snapshot_id: str | None = None
    index: int = 0
    """Which of one request's copies this is, from 0."""
    generation: int = 0
    """How many forks lie between this sandbox and one made from a template."""
    certificates: str = ""
    """Authorities, in PEM, to trust besides the image's."""


@dataclass(frozen=True)
class TerminalSize:
    cols: int
    rows: int


@dataclass(frozen=True)
class Command:
    """`argv[0]` is looked up on the command's own PATH. No shell is involved."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    """Laid over PATH, HOME, USER and LOGNAME and then the sandbox's variables."""
    cwd: str | None = None
    """Relative to the user's home. None means the sandbox's workdir."""
    user: str | None = None
    """`user[:group]`, by name or number. None means the sandbox's user."""
    stdin: bool = False
    """A pipe that `send_input` writes to, instead of /dev/null."""
    terminal: TerminalSize | None = None
    tag: str | None = None
    timeout: float | None = None
    """Seconds until SIGKILL goes to the whole group. It keeps counting in every fork."""
    kill_on_close: bool = False
    """Kill the group if the stream from `start` is closed before the exit. Forks are spared."""


@dataclass(frozen=True)
class ProcessInfo:
    pid: Pid
    argv: list[str]
    env: dict[str, str]
    """The command's own variables only."""
    cwd: str | None
    tag: str | None


@dataclass(frozen=True)
class Output:
    channel: Channel
    view: bytes | memoryview
    """Part of the agent's reply, which spares a flood a copy."""

    @property
    def data(self) -> bytes:
        return bytes(self.view)


@dataclass(frozen=True)
class ResourceUsage:
    cpu_user_ms: Count
    cpu_sys_ms: Count
    peak_memory_bytes: Count
    page_faults_major: Count
    context_switches_involuntary: Count
    io_read_bytes: Count
    io_write_bytes: Count


@dataclass(frozen=True)
class Exit:
    code: Annotated[int, Field(ge=-1, le=255)]
    """-1 if a signal ended the process."""
    signal: Annotated[int, Field(ge=1, le=64)] | None
    timed_out: bool
    killed_at: float | None
    """The time of a SIGKILL that the agent did not send."""
    duration_ms: Count
    usage: ResourceUsage
    oom_killed: bool = False
    """Only the engine knows, so the client fills this in."""


@dataclass(frozen=True)
class Completed:
    exit: Exit
    stdout: bytes
    stderr: bytes


class Observer(Protocol):
    """Told on the event loop what commands do. Its methods must neither block nor raise."""

    def started(self, pid: int, command: Command) -> None: ...

    def output(self, pid: int, output: Output) -> None:
        """Each byte that reaches any stream of this client, once."""

    def exited(self, pid: int, exit: Exit) -> None:
        """Once for each process that this client started or attached to, watched or not."""


@dataclass(frozen=True)
class Entry:
    """A file's facts. For a symlink, `kind` and `mode` are its target's."""

    name: str
    path: str
    kind: Literal["file", "directory", "other"]
    """`other` is a broken link, a device, a FIFO or a socket."""
    size: Count
    mode: Annotated[int, Field(ge=0, le=0o777)]
    """Permission bits."""
    permissions: str
    """As `ls -l` shows them."""
    owner: str
    group: str
    modified_ns: Annotated[int, Field(gt=-(2**63), lt=2**63)]
    symlink_target: str | None
    """Absolute, and set for symlinks only."""
    metadata: dict[str, str]
    """The `user.e2b.` extended attributes, without that prefix."""


@dataclass(frozen=True)
class Unpacked:
    """The regular files that a tar held."""

    files: Count
    bytes: Count


@dataclass(frozen=True)
class FileEvent:
    name: str
    """Relative to the watched folder."""
    kind: Literal["create", "write", "remove", "rename", "chmod"]
    entry: Entry | None


@dataclass(frozen=True)
class ServiceSpec:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    env_exact: bool = False
    """As Docker: only `env`, with PATH and HOME if it lacks them, and `cwd` made if missing."""
    cwd: str | None = None
    user: str | None = None
    """`user[:group]`. None means root."""
    stop_signal: Annotated[int, Field(ge=1, le=64)] = 15
    stop_grace: float = 10
    log_buffer_bytes: int = 2 << 20
    """At most 16 MiB."""
    restart: Literal["never", "on-failure", "always"] = "never"
    max_retries: int = 0
    """For `on-failure`. 0 means no limit."""


@dataclass(frozen=True)
class ServiceStatus:
    state: Literal["idle", "running", "stopping", "backing_off", "stopped", "failed"]
    spec: ServiceSpec | None
    pid: Pid | None
    started_at_ms: Count | None
    uptime_ms: Count | None
    restarts: Count
    last_exit: Exit | None
    last_error: str | None
    """Why the last launch failed. Then `last_exit` is None."""
    last_exit_requested: bool
    last_exit_at_ms: Count | None
    rss_bytes: Count | None
    peak_rss_bytes: Count | None
    log_first_seq: Count
    log_next_seq: Count
    log_dropped_bytes: Count


@dataclass(frozen=True)
class ServiceLogRecord:
    seq: int
    channel: Literal["stdout", "stderr"]
    unix_ms: int
    data: bytes


@dataclass(frozen=True)
class ServiceLogs:
    records: list[ServiceLogRecord]
    first_seq: int
    next_seq: int
    """Where the next read starts."""
    dropped_records: int
    dropped_bytes: int
