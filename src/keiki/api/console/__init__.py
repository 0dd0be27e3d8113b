"""The console's files. They hold no data: the page asks the API for it, with the user's key."""

from functools import cache
from importlib.resources import files

from aiohttp import web

from keiki.errors import NotFoundError

PATH = "/console/"

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy to make trusted values, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    # Guests' pages are on the same site, so these keep them out of this one's process and window.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Origin-Agent-Cluster": "?1",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def install(app: web.Application) -> None:
    app.router.add_get(PATH.rstrip("/"), _redirect)
    app.router.add_get(PATH + "{name:[^/]*}", _serve)


async def _redirect(request: web.Request) -> web.Response:
    return web.Response(status=308, headers={"Location": PATH.lstrip("/")})


async def _serve(request: web.Request) -> web.Response:
    name = request.match_info["name"] or "index.html"
    if (body := _assets().get(name)) is None:
        raise NotFoundError("the console has no such file")
    media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
    return web.Response(body=body, content_type=media_type, charset="utf-8", headers=_HEADERS)


@cache
def _assets() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__name__) / "static").iterdir()}
