"""Assembles the listener."""

from aiohttp import web

from keiki.api import console, ingress
from keiki.api.common import make_listener
from keiki.api.e2b import volume_content
from keiki.api.e2b.envd import browsers, download, filesystem, process, status, upload
from keiki.api.e2b.platform import (
    branching,
    builds,
    errors,
    events,
    mapping,
    monitoring,
    sandboxes,
    secrets,
    snapshots,
    templates,
    unsupported,
    volumes,
)
from keiki.core import Core


def make_app(core: Core) -> web.Application:
    tables = [
        sandboxes.routes,
        snapshots.routes,
        branching.routes,
        mapping.routes,
        templates.routes,
        builds.routes,
        monitoring.routes,
        events.routes,
        secrets.routes,
        volumes.routes,
        volume_content.routes,
        unsupported.routes,
        status.routes,
        download.routes,
        upload.routes,
        process.calls,
        process.streams,
        filesystem.calls,
        filesystem.streams,
    ]
    app = make_listener(core, errors.PLATFORM, tables)
    console.install(app)
    ingress.install(app)
    if not core.settings.no_auth:
        browsers.allow_any_origin(app)
    return app
