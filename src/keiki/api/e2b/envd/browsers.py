"""Lets pages on any origin call envd, as E2B does, so that they can use signed URLs.

That gives a page nothing it lacks: every call needs a token or a signature, and none is a cookie.
"""

from aiohttp import web
from aiohttp.typedefs import Handler

from keiki.api.ingress import is_for_guest

_PREFIXES = ("/files", "/health", "/process.Process/", "/filesystem.Filesystem/")
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST",
    # The wildcard does not cover Authorization.
    "Access-Control-Allow-Headers": "*, Authorization",
    "Access-Control-Max-Age": "7200",
}


def allow_any_origin(app: web.Application) -> None:
    app.middlewares.insert(0, _answer_preflight)
    app.on_response_prepare.append(_open_up)


def _from_page(request: web.Request) -> bool:
    ours = "Origin" in request.headers and request.path.startswith(_PREFIXES)
    return ours and not is_for_guest(request)


@web.middleware
async def _answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.method == "OPTIONS" and _from_page(request):
        return web.Response(status=204, headers=_PREFLIGHT)
    return await handler(request)


async def _open_up(request: web.Request, response: web.StreamResponse) -> None:
    if _from_page(request):
        response.headers["Access-Control-Allow-Origin"] = "*"
        response.headers["Access-Control-Expose-Headers"] = "*"
