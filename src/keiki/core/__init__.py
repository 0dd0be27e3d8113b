"""Sandboxes, snapshots, keys and admission. Knows neither HTTP nor Linux."""

from keiki.core.access import read_first_key
from keiki.core.errors import (
    RateLimitedError,
    SandboxNotFoundError,
    SnapshotNotFoundError,
    StateError,
    TeamLimitError,
    TemplateNotFoundError,
)
from keiki.core.facade import Core
from keiki.core.policy import Operation, Policy, Principal, Team
from keiki.core.records import (
    CopySpec,
    Lifecycle,
    LogPage,
    LogRecord,
    Network,
    Page,
    Sample,
    SandboxFilter,
    SandboxSpec,
    Snapshot,
)
from keiki.core.sandbox import Sandbox
from keiki.core.settings import BaseRoot, Settings
from keiki.core.states import State
from keiki.network import PortMapping

__all__ = [
    "BaseRoot",
    "CopySpec",
    "Core",
    "Lifecycle",
    "LogPage",
    "LogRecord",
    "Network",
    "Operation",
    "Page",
    "Policy",
    "PortMapping",
    "Principal",
    "RateLimitedError",
    "Sample",
    "Sandbox",
    "SandboxFilter",
    "SandboxNotFoundError",
    "SandboxSpec",
    "Settings",
    "Snapshot",
    "SnapshotNotFoundError",
    "State",
    "StateError",
    "Team",
    "TeamLimitError",
    "TemplateNotFoundError",
    "read_first_key",
]
