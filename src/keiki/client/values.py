"""What the client's calls take and give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Generic, Literal, TypeVar

S = TypeVar("S")

Keep = Literal["all", "none", "first"]


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One fork's own variables and metadata, which are laid over its source's."""

    envs: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Task(Variant):
    """What one copy of a map does. Without `cmd` or `cwd`, the map's own apply."""

    cmd: str | None = None
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """Written first, by path. A relative path starts at the user's home."""
    cwd: str | None = None


@dataclass(frozen=True)
class TaskResult(Generic[S]):
    index: int
    """Of its task."""
    status: Literal["succeeded", "failed", "timed_out", "cancelled", "error"]
    exit_code: int | None
    """None if it was cancelled or had an error."""
    stdout: str
    stderr: str
    duration_ms: int | None
    error: Exception | None
    """Why its copy did not start, get its files or finish its command."""
    sandbox: S | None
    """Its copy, if that was kept."""

    @property
    def ok(self) -> bool:
        return self.status == "succeeded"


@dataclass(frozen=True)
class Change:
    path: str
    """Absolute. An empty folder's ends with `/`."""
    kind: Literal["added", "modified", "deleted"]


@dataclass(frozen=True)
class Node:
    """A sandbox or a snapshot in the lineage."""

    id: str
    kind: Literal["sandbox", "snapshot"]
    parent_id: str | None
    """Its nearest ancestor that still exists."""
    state: Literal["running", "paused", "stored"]
    name: str | None
    template_id: str
    created_at: datetime
    metadata: dict[str, str]
    private_memory_bytes: int
    shared_memory_bytes: int
    disk_bytes: int | None


@dataclass(frozen=True)
class KilledTree:
    """The IDs of what was killed or deleted."""

    sandboxes: list[str]
    snapshots: list[str]
