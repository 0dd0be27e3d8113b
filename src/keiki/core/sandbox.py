"""A sandbox as the core holds it. The API layers read its fields and change none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from keiki.core.ids import new_token
from keiki.core.mounts import VolumeMount
from keiki.core.records import DEFAULT_USER, Lifecycle, Network
from keiki.core.states import State
from keiki.engine.interface import Resources
from keiki.network import PortMapping


@dataclass(eq=False, kw_only=True)
class Sandbox:
    id: str
    team_id: str
    key_id: str
    template_id: str
    """`base`, or the ID of the snapshot that it or its ancestor was created from."""
    alias: str | None
    """That template's name, if it has one."""
    root_template: str
    """The template at the start of its line of descent."""
    resources: Resources
    metadata: Mapping[str, str]
    env: Mapping[str, str]
    lifecycle: Lifecycle
    network: Network
    user: str = DEFAULT_USER
    workdir: str | None = None
    published: tuple[PortMapping, ...] = ()
    mounts: tuple[VolumeMount, ...] = ()
    profile: str | None = None
    parent_id: str | None = None
    """The sandbox that it was forked from."""
    source_snapshot_id: str | None = None
    ancestors: tuple[str, ...] = ()
    """The sandboxes and snapshots above it that existed when it started, nearest first."""
    first_tree: str = field(default="", repr=False)
    """The files that it started with, which it holds for diffs."""
    index: int = 0
    """Which of one request's copies it is."""
    generation: int = 0
    state: State = State.STARTING
    created_at: float = 0.0
    started_at: float = 0.0
    """When it last started or resumed."""
    end_at: float | None = None
    """When it expires; while paused, when it was paused. None never expires."""
    paused_with_memory: bool = True
    delete_at: float | None = None
    """While paused, when its retention runs out."""
    lifetime: float | None = None
    """The timeout that it was last started with."""
    time_left: float | None = None
    """While paused, how long it still had to run."""
    parked: Literal["until_used", "until_room"] | None = None
    """Set if the server paused it unasked. Then `end_at` is still when it expires."""
    parked_bytes: int = 0
    service_log_seq: int | None = None
    """How far its service's output has been logged. None until it has a service."""
    tokens: dict[str, str] = field(default_factory=dict, repr=False)
    """Access tokens by key ID."""
    trace: str = field(default="", repr=False)
    """How the engine finds its latest machine after a restart."""
    traffic_token: str = field(default_factory=new_token, repr=False)
    """What its ports ask for, unless they are public."""
    idempotency: tuple[str, str] | None = None
    """The key that it was created under, and a fingerprint of that request."""
    cause: str | None = None
    """Why it ended, from the moment that its kill begins."""

    @property
    def wakes_on_use(self) -> bool:
        return self.lifecycle.auto_resume or self.parked is not None

    @property
    def guest_env(self) -> dict[str, str]:
        """What every command gets."""
        own = {
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": self.id,
            "E2B_TEMPLATE_ID": self.template_id,
        }
        return {**self.env, **own}
