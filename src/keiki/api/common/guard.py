"""Keeps web pages away from a server that asks for no key.

Any page that the operator visits can send requests to loopback: directly, or under its own name
after pointing that name at 127.0.0.1. The browser gives it away in Origin, Sec-Fetch-Site or Host.
"""

import re
from functools import lru_cache
from ipaddress import ip_address

from aiohttp import web

from keiki.errors import ForbiddenError

_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.-]+))(?::[0-9]{1,5})?")
_HINT = "a server started with --no-auth answers local programs only"


def refuse_foreign(request: web.Request) -> None:
    host = request.headers.get("Host", "localhost").lower()
    if not _is_loopback(host):
        raise ForbiddenError(f"the Host header {host!a:.100} is not a loopback name", hint=_HINT)
    # Another port or name on loopback is foreign too: a guest's own pages are served there.
    origin = request.headers.get("Origin")
    if origin is not None and origin.lower() != f"{request.scheme}://{host}":
        raise ForbiddenError(f"the Origin header {origin!a:.100} is not this server", hint=_HINT)
    if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        raise ForbiddenError("the request comes from another site's page", hint=_HINT)


@lru_cache(maxsize=64)
def _is_loopback(authority: str) -> bool:
    match = _AUTHORITY.fullmatch(authority)
    if match is None:
        return False
    name = (match["v6"] or match["name"]).removesuffix(".")
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
