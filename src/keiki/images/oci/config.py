"""What an image says about running it."""

import json
import re
import signal
from dataclasses import dataclass, field
from typing import Any

from keiki.images.oci.tools import ImageError

_PORT = re.compile(r"([0-9]{1,5})(?:/(tcp|udp))?")


@dataclass(frozen=True)
class RunConfig:
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    workdir: str | None = None
    stop_signal: int | None = None
    ports: tuple[tuple[int, str], ...] = ()
    """Each with its protocol."""


def parse_config(text: bytes, architecture: str) -> RunConfig:
    """skopeo has checked each field's type."""
    document = json.loads(text)
    built_for = f"{document.get('os') or 'linux'}/{document.get('architecture') or architecture}"
    if built_for != f"linux/{architecture}":
        raise ImageError(f"it is for {built_for[:50]}, and this server is linux/{architecture}")
    config: dict[str, Any] = document.get("config") or {}
    variables = (entry.partition("=") for entry in config.get("Env") or ())
    ports = filter(None, map(_PORT.fullmatch, config.get("ExposedPorts") or ()))
    return RunConfig(
        entrypoint=tuple(config.get("Entrypoint") or ()),
        cmd=tuple(config.get("Cmd") or ()),
        env={name: value for name, _, value in variables if name},
        user=config.get("User") or None,
        workdir=config.get("WorkingDir") or None,
        stop_signal=_signal_number(config.get("StopSignal") or ""),
        ports=tuple(sorted({(int(port[1]), port[2] or "tcp") for port in ports})),
    )


def _signal_number(text: str) -> int | None:
    name = text.upper().removeprefix("SIG")
    if known := signal.Signals.__members__.get(f"SIG{name}"):
        return known.value
    match = re.fullmatch(r"(RTMIN\+)?([0-9]{1,2})", name)
    number = int(match[2]) + (signal.SIGRTMIN if match[1] else 0) if match else 0
    return number if 0 < number <= signal.SIGRTMAX else None
