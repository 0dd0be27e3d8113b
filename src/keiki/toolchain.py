"""The programs that `keiki setup` fetches and the engine runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

RUNTIME_MOUNT = "/.keiki"
"""Where a guest sees the runtime, read-only."""


@dataclass(frozen=True)
class Criu:
    root: Path
    """A private root file system holding CRIU and its libraries. CRIU runs confined to it."""
    program: str
    """CRIU's path inside `root`."""
    version: str


@dataclass(frozen=True)
class Runtime:
    """The agent and the private Python it runs on. It needs nothing from the guest's image."""

    root: Path
    digest: str
    """Lowercase hex that changes when any file under `root` does."""
    argv: tuple[str, ...]
    """Starts the agent once `root` is mounted at RUNTIME_MOUNT."""
    environment: Mapping[str, str]
    """The agent's whole environment. It keeps the C library out of the guest's files."""
