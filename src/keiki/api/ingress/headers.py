"""What a request and its reply lose and gain on the way through."""

from aiohttp import web
from multidict import CIMultiDict, MultiMapping

from keiki.api.ingress.addressing import ID_HEADER, PORT_HEADER, Target
from keiki.core import Sandbox
from keiki.core.ids import same_secret

TRAFFIC_TOKEN = "E2B-Traffic-Access-Token"
ACCESS_TOKEN = "X-Access-Token"

_FOR_ONE_HOP = (
    "Connection",
    "Expect",
    "Keep-Alive",
    "Proxy-Authenticate",
    "Proxy-Authorization",
    "Proxy-Connection",
    "TE",
    "Trailer",
    "Transfer-Encoding",
    "Upgrade",
)
_OURS = (TRAFFIC_TOKEN, ID_HEADER, PORT_HEADER)
_API_CREDENTIALS = ("Cookie", "X-API-Key")
_ORIGIN_WIDE = ("Alt-Svc", "Clear-Site-Data", "Set-Cookie", "Strict-Transport-Security")
_INERT = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "X-Content-Type-Options": "nosniff",
}


def for_guest(request: web.Request, target: Target, sandbox: Sandbox) -> CIMultiDict[str]:
    dropped = _OURS if target.own_origin else _OURS + _API_CREDENTIALS
    headers = _without(request.headers, dropped)
    # A guest's own server may use a header of that name too.
    given = headers.getall(ACCESS_TOKEN, ())
    if any(same_secret(each, token) for each in given for token in sandbox.tokens.values()):
        del headers[ACCESS_TOKEN]
    host = request.headers.get("Host", "localhost")
    headers["Host"] = sandbox.network.ingress.host_for(target.port) or host
    # A proxy in front of Keiki knows these better.
    headers.setdefault("X-Forwarded-Host", host)
    headers.setdefault("X-Forwarded-Proto", request.scheme)
    hops = (*headers.getall("X-Forwarded-For", ()), request.remote or "unknown")
    headers["X-Forwarded-For"] = ", ".join(hops)
    return headers


def for_client(reply: MultiMapping[str], target: Target) -> CIMultiDict[str]:
    """On the API's origin, a guest's reply can run nothing and leave nothing behind."""
    if target.own_origin:
        return _without(reply, ())
    headers = _without(reply, _ORIGIN_WIDE)
    headers.update(_INERT)
    return headers


def _without(headers: MultiMapping[str], names: tuple[str, ...]) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    listed = (name.strip() for line in kept.getall("Connection", ()) for name in line.split(","))
    for name in (*_FOR_ONE_HOP, *listed, *names):
        kept.popall(name, None)
    return kept
