"""What is asked of a build, and what is stored about templates and images.

A layer is a stored checkpoint: the files after one step, or a warm snapshot. Records name layers
by their checkpoints' IDs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from keiki.engine.interface import Resources
from keiki.images.oci import Credentials, RunConfig

Status = Literal["waiting", "building", "ready", "error"]
Level = Literal["debug", "info", "warn", "error"]


@dataclass(frozen=True)
class Step:
    kind: str
    """COPY, RUN, ENV, WORKDIR or USER."""
    arguments: tuple[str, ...]
    files_hash: str | None = None
    force: bool = False


@dataclass(frozen=True)
class Recipe:
    """It starts from exactly one of an image and a template."""

    from_image: str | None = None
    from_template: str | None = None
    credentials: Credentials | None = None
    steps: tuple[Step, ...] = ()
    start_command: str | None = None
    ready_command: str | None = None
    force: bool = False


@dataclass(frozen=True)
class Context:
    """How commands run: in later steps, and in the template's sandboxes."""

    user: str
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Start:
    command: str | None
    ready: str | None
    context: Context


@dataclass(frozen=True)
class Stage:
    """What a step leaves to the next."""

    files: str
    context: Context
    start: Start | None = None


@dataclass(frozen=True)
class Failure:
    message: str
    step: str | None = None
    """`base`, a step's number from 1, or `finalize`."""


@dataclass(frozen=True, slots=True)
class LogEntry:
    time: float
    level: Level
    step: str
    message: str


@dataclass
class Layer:
    id: str
    key: str
    """A digest of everything that went into it."""
    created_at: float


@dataclass
class Build:
    id: str
    template_id: str
    tags: list[str]
    """Those that it takes when it succeeds."""
    resources: Resources
    created_at: float
    status: Status = "waiting"
    finished_at: float | None = None
    failure: Failure | None = None
    layers: list[str] = field(default_factory=list)
    """Every layer that it made or reused."""
    uploads: list[str] = field(default_factory=list)
    stage: Stage | None = None
    """After its last step."""
    warm: str | None = None


@dataclass(frozen=True)
class Tag:
    build_id: str
    assigned_at: float


@dataclass
class Template:
    id: str
    team_id: str | None
    """None for one that every team may use."""
    name: str
    """`<team>/<name>`, or the bare name of one that every team may use."""
    created_at: float
    tags: dict[str, Tag] = field(default_factory=dict)
    build_count: int = 0
    spawn_count: int = 0
    last_spawned_at: float | None = None

    @property
    def alias(self) -> str:
        return self.name.rpartition("/")[2]


@dataclass
class Image:
    id: str
    team_id: str
    digest: str
    names: list[str]
    """In full, such as `docker.io/library/python:3`."""
    config: RunConfig
    content_bytes: int
    entries: int
    created_at: float
    layers: list[str]
    """Its files, then its warm snapshot once a sandbox has needed one."""
    imported: bool = False
    only_for_builds: bool = False
    """Nobody else has asked for it, so it goes with the last build that has its files."""
