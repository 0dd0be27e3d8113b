"""A sandbox as the core holds it. The API layers read its fields and change none."""

from collections.abc import Mapping
from dataclasses import dataclass

from keiki.core.records import Lifecycle, Network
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
    resources: Resources
    metadata: Mapping[str, str]
    env: Mapping[str, str]
    lifecycle: Lifecycle
    network: Network
    published: tuple[PortMapping, ...] = ()
    profile: str | None = None
    parent_id: str | None = None
    """The sandbox that it was forked from."""
    source_snapshot_id: str | None = None
    state: State = State.STARTING
    created_at: float = 0.0
    started_at: float = 0.0
    """When it last started or resumed."""
    end_at: float | None = None
    """When it expires; while paused, when it was paused. None never expires."""
    paused_with_memory: bool = True
    cause: str | None = None
    """Why it ended, from the moment that its kill begins."""
