"""Serves route tables: guard, policy check, inputs, handler, and the dialect's errors."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from keiki.api.common.dialect import Dialect
from keiki.api.common.guard import refuse_foreign
from keiki.api.common.inputs import parse_text, read_json
from keiki.api.common.openapi import describe
from keiki.api.common.problems import problem_of
from keiki.api.common.request_log import log_request, name_request
from keiki.api.common.routes import PATH_PARAMETER, Access, Call, Reply, Route, RouteTable
from keiki.api.common.runner import DIALECT, MAX_LINE_BYTES
from keiki.core import Core, Operation
from keiki.errors import InvalidError

CORE = web.AppKey("core", Core)


def make_listener(core: Core, dialect: Dialect, tables: Iterable[RouteTable]) -> web.Application:
    """An application serving `tables`, and their description at /openapi.json. `Runner` runs it."""
    routes = [route for table in tables for route in table]
    dialects: dict[Handler, Dialect] = {}
    keyless = core.settings.no_auth

    @web.middleware
    async def answer_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if len(request.raw_path) > MAX_LINE_BYTES:
                raise InvalidError(f"the URL is longer than the limit of {MAX_LINE_BYTES} bytes")
            if keyless:
                refuse_foreign(request)
            return await handler(request)
        except Exception as error:
            if request.writer.output_size or request.transport is None:
                raise  # No status can follow; aiohttp drops the connection.
            problem = problem_of(error, request)
            response = dialects.get(request.match_info.handler, dialect).render_error(problem)
            response.headers.update(problem.headers)
            return response

    @cache
    def document() -> str:
        return json.dumps(describe(dialect, routes))

    async def serve_document(request: web.Request) -> web.Response:
        return web.json_response(text=document())

    app = web.Application(middlewares=[log_request, answer_failures])
    app.on_response_prepare.append(name_request)
    app[DIALECT] = dialect
    app[CORE] = core
    app.router.add_get("/openapi.json", serve_document)
    # aiohttp joins a path's methods, as a 405's Allow header needs, only if they come together.
    for route in sorted(routes, key=lambda route: route.path):
        # Its default pattern excludes braces, which would turn a malformed ID's 400 into a 404.
        path = PATH_PARAMETER.sub(lambda match: f"{{{match[1]}:{match[2] or '[^/]+'}}}", route.path)
        handler = _bind(core, route.dialect or dialect, route)
        dialects[handler] = route.dialect or dialect
        app.router.add_route(route.method, path, handler)
    return app


def _bind(core: Core, dialect: Dialect, route: Route) -> Handler:
    operations = [route.verb] if isinstance(route.verb, Operation) else []

    async def handle(request: web.Request) -> web.StreamResponse:
        arguments: list[Any] = [await route.admit(request) if route.admit else request]
        if route.verb is not Access.PUBLIC:
            caller = core.authenticate(dialect.find_key(request))
            caller.require(*operations)
            arguments = [Call(core, caller, request)]
        for name, adapter in route.parameters.items():
            arguments.append(parse_text(request.match_info[name], adapter, name))
        inputs = {}
        if route.query is not None:
            inputs["query"] = parse_text(_query_of(request), route.query, "query")
        if route.body is not None:
            inputs["body"] = await read_json(request, route.body, limit=route.max_body)
        result = await route.handler(*arguments, **inputs)
        if route.verb is not Access.PUBLIC:
            await core.flush()
        return _respond(dialect, route, result)

    return handle


def _query_of(request: web.Request) -> dict[str, str]:
    """An empty value counts as absent, and a repeated name as one comma-separated list."""
    values: dict[str, list[str]] = {}
    for name, value in request.query.items():
        if value:
            values.setdefault(name, []).append(value)
    return {name: ",".join(parts) for name, parts in values.items()}


def _respond(dialect: Dialect, route: Route, result: Any) -> web.StreamResponse:
    if isinstance(result, web.StreamResponse):
        return result
    reply = result if isinstance(result, Reply) else Reply(result)
    status = reply.status or route.statuses[0]
    if route.reply is None:
        return web.Response(status=status, headers=reply.headers)
    nulls = dialect.sends_nulls
    body = route.reply.dump_json(
        reply.value, by_alias=True, exclude_unset=nulls, exclude_none=not nulls
    )
    return web.Response(
        status=status, headers=reply.headers, body=body, content_type="application/json"
    )
