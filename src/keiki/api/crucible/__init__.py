"""The listener that speaks crucible's REST API."""

from aiohttp import web

from keiki.api.common import make_listener
from keiki.api.crucible import (
    execution,
    files,
    images,
    logs,
    sandboxes,
    service,
    snapshots,
    system,
    unsupported,
    volumes,
)
from keiki.api.crucible.dialect import CRUCIBLE
from keiki.core import Core

__all__ = ["make_app"]


def make_app(core: Core) -> web.Application:
    areas = (
        system,
        sandboxes,
        snapshots,
        execution,
        files,
        images,
        service,
        logs,
        volumes,
        unsupported,
    )
    return make_listener(core, CRUCIBLE, [area.routes for area in areas])
