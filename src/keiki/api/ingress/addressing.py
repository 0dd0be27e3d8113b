"""Which sandbox and port a request is for."""

import re
from dataclasses import dataclass

from aiohttp import web

from keiki.errors import InvalidError

ENVD_PORT = 49983
ID_HEADER, PORT_HEADER = "E2b-Sandbox-Id", "E2b-Sandbox-Port"

_SANDBOX_HOST = re.compile(r"(?P<port>[0-9]{1,5})-(?P<id>[a-z0-9]{8,64})\.")
_PORT = re.compile(r"[0-9]{1,5}")


@dataclass(frozen=True, slots=True)
class Target:
    sandbox_id: str
    port: int
    own_origin: bool
    """Whether the Host header names it, so that a browser keeps it apart from the API."""


def named_sandbox(request: web.Request) -> str | None:
    host = _host(request)
    return host["id"] if host else request.headers.get(ID_HEADER) or None


def is_for_guest(request: web.Request) -> bool:
    """Whether it is for a server in a sandbox, and so must never be taken for a call to the API."""
    return _port_text(request) not in ("", str(ENVD_PORT))


def target_of(request: web.Request) -> Target:
    text = _port_text(request)
    if not (_PORT.fullmatch(text) and 1 <= int(text) <= 65535):
        raise InvalidError(f"a sandbox's port must be from 1 to 65535, not {text!a:.20}")
    if (sandbox_id := named_sandbox(request)) is None:
        raise InvalidError(f"the {ID_HEADER} header is missing")
    host = _host(request)
    return Target(sandbox_id, int(text), host is not None and host["port"] == text)


def _host(request: web.Request) -> re.Match[str] | None:
    return _SANDBOX_HOST.match(request.headers.get("Host", "").lower())


def _port_text(request: web.Request) -> str:
    """A guest's own host wins, or its pages could reach the API from their origin."""
    host = _host(request)
    port = host["port"] if host else ""
    return port if port not in ("", str(ENVD_PORT)) else request.headers.get(PORT_HEADER) or port
