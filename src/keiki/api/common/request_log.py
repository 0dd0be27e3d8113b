"""Gives each request an ID, which its reply and every line logged on its behalf carry."""

import logging
import os
import re
import time
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler

HEADER = "X-Request-ID"
REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

_USABLE_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")

log = logging.getLogger("keiki.requests")


@web.middleware
async def log_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    given = request.headers.get(HEADER, "")
    # Each request has a task, and so a context, of its own.
    REQUEST_ID.set(given if _USABLE_ID.fullmatch(given) else os.urandom(8).hex())
    began, status = time.perf_counter(), 0  # 0: the client left, or the reply broke off
    try:
        response = await handler(request)
        status = response.status
        return response
    finally:
        level = logging.DEBUG if request.method == "GET" and status < 400 else logging.INFO
        if log.isEnabledFor(level):
            # The query is left out, since it may hold a signature.
            fields = {
                "method": request.method,
                "path": request.path[:200],
                "status": status,
                "ms": round((time.perf_counter() - began) * 1000, 1),
            }
            log.log(level, "request", extra={"fields": fields})


async def name_request(request: web.Request, response: web.StreamResponse) -> None:
    if known := REQUEST_ID.get():
        response.headers[HEADER] = known
