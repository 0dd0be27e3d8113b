"""What the daemon decides for the core."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from keiki.network import Perimeter


@dataclass(frozen=True)
class Settings:
    max_sandboxes: int = 4096
    """Running at once, over all teams. Paused sandboxes do not count."""
    max_memory_mib: int | None = None
    """What all sandboxes and zygotes may really hold. The host's memory limits them too."""
    no_auth: bool = False
    """A caller with no key acts for the default team. The daemon allows it on loopback only."""
    publish_host: str = "127.0.0.1"
    """Where a published port with no `host_ip` binds: the address that the daemon listens on."""
    perimeter: Perimeter = field(default_factory=Perimeter)
    """What sandboxes may reach at most, and what the daemon may dial for a client."""
    trusted_certificates: str = ""
    """Authorities, in PEM, that every sandbox trusts besides its image's."""
    on_stop: Literal["keep", "pause", "kill"] = "kill"
    """What becomes of running sandboxes when the core closes."""
    base_packages: tuple[str, ...] = ()
    """Debian packages that the `base` template has besides its own."""
    spares: int = 0
    """Restores to keep ready for each template that is in frequent use."""
    sample_seconds: float = 5.0


@dataclass(frozen=True)
class BaseRoot:
    """The root file system of the `base` template."""

    path: Path
    digest: str
