"""The plain values that cross the core's boundary. Times are Unix seconds; IDs are bare."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from keiki.core.agent import ServiceSpec
from keiki.core.mounts import VolumeMount
from keiki.core.states import State
from keiki.engine.interface import Resources
from keiki.network import Network as Network
from keiki.network import PortMapping

T = TypeVar("T")

BASE = "base"
DEFAULT_TAG = "default"
DEFAULT_USER = "user"


@dataclass(frozen=True)
class Lifecycle:
    on_timeout: Literal["kill", "pause"] = "kill"
    pause_memory: bool = True
    """Whether a pause on timeout keeps memory."""
    auto_resume: bool = False
    paused_retention: float | None = None
    """Seconds that it may stay paused before it is deleted. None is for ever."""


@dataclass(frozen=True)
class SandboxSpec:
    """A request to create. A size of None is the template's."""

    template: str = BASE
    """`base`, or any form of snapshot reference that `Core.get_snapshot` takes."""
    timeout: float | None = None
    """Seconds from the reply. None never expires."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    cpus: int | None = None
    memory_mib: int | None = None
    min_disk_mib: int = 0
    lifecycle: Lifecycle = Lifecycle()
    network: Network = field(default_factory=Network)
    publish: tuple[PortMapping, ...] = ()
    mounts: tuple[VolumeMount, ...] = ()
    service: ServiceSpec | None = None
    """Started before the reply. Its output goes to the sandbox's log."""
    profile: str | None = None
    """Only kept, to be echoed. Forks do not inherit it."""


@dataclass(frozen=True)
class CopySpec:
    """How one fork differs from its source. The mappings are laid over the source's."""

    env: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    egress: bool = True
    """False cuts it. True keeps the source's policy."""


@dataclass(frozen=True)
class Snapshot:
    """A stored checkpoint that sandboxes start from. The `base` template is one too."""

    id: str
    team_id: str | None
    """None for a template that every team may use."""
    source_id: str
    root_template: str
    """The template at the start of its line of descent."""
    generation: int
    name: str | None
    """`<team>/<name>`, if it was given one."""
    tag: str
    created_at: float
    resources: Resources
    has_memory: bool
    env: Mapping[str, str]
    network: Network
    ancestors: tuple[str, ...] = field(default=(), kw_only=True)
    """As a sandbox's."""
    user: str = DEFAULT_USER
    workdir: str | None = None
    expires_at: float | None = None

    @property
    def reference(self) -> str:
        """`<team>/<name>:<tag>`, or `<id>:default`."""
        return f"{self.name or self.id}:{self.tag}"


@dataclass(frozen=True)
class SandboxFilter:
    states: frozenset[State] = frozenset()
    """Compared with `State.listed_as`. Empty matches all."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None
    started_after: float | None = None


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    next_token: str | None


@dataclass(frozen=True, slots=True)
class Sample:
    time: float
    cpu_percent: float
    """Of all the sandbox's CPUs together, 0 to 100. Totals are in `Sandbox.resources`."""
    memory_bytes: int
    cache_bytes: int
    disk_bytes: int


LogSource = Literal["sandbox", "exec", "service"]
LogStream = Literal["stdout", "stderr", "event"]


@dataclass(frozen=True, slots=True)
class LogRecord:
    time: float
    source: LogSource
    """`sandbox` holds lifecycle events, limits that acted, and the cause of death."""
    stream: LogStream
    text: str


@dataclass(frozen=True)
class LogPage:
    records: list[LogRecord]
    next_offset: int
