"""A webhook, and the record of what was sent to it."""

from dataclasses import dataclass, field

from pydantic import TypeAdapter

from keiki.core.events.event import Kind, SandboxEvent


@dataclass(frozen=True, kw_only=True)
class Webhook:
    id: str
    team_id: str
    created_at: float
    name: str
    url: str
    enabled: bool
    kinds: tuple[Kind, ...]
    sealed_secret: str = field(repr=False)


@dataclass(frozen=True)
class Attempt:
    id: str
    time: float
    milliseconds: int
    status: int | None
    """The receiver's HTTP status, if it gave one."""
    error: str | None
    """None if it succeeded."""


@dataclass(frozen=True)
class Delivery:
    event: SandboxEvent
    attempts: list[Attempt]
    due_at: float | None
    """When it is tried next. None once it has succeeded or been given up."""


ATTEMPTS_JSON = TypeAdapter(list[Attempt])
