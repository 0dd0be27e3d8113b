"""envd's wording of failures: an HTTP status for files, and a Connect code for RPCs."""

from dataclasses import replace

from aiohttp import web
from pydantic import BaseModel

from keiki.api.common import Dialect, Problem, json_response
from keiki.api.e2b.wire import Error
from keiki.core import SandboxNotFoundError, StateError
from keiki.core.agent import (
    AgentError,
    DiskFullError,
    OverrunError,
    PathExistsError,
    UnknownUserError,
)

TOKEN_HEADER = "X-Access-Token"

_NOT_RUNNING = "The sandbox was not found"
"""Clients look for these words to tell a sandbox that is gone from one that does not answer."""

_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    415: "unimplemented",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "resource_exhausted",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}


class RpcError(BaseModel):
    code: str | int
    """A Connect code, or 502 if the sandbox is not running."""
    message: str


def _http_error(problem: Problem) -> Error:
    match problem.cause:
        case SandboxNotFoundError(cause=cause):
            return Error(code=502, message=f"{_NOT_RUNNING}: {cause}" if cause else _NOT_RUNNING)
        case StateError(state=state):
            return Error(code=502, message=f"{_NOT_RUNNING} running: it is {state}")
        case AgentError():
            return Error(code=502, message=problem.message)
        case UnknownUserError():
            return Error(code=401, message=problem.message)
        case DiskFullError():
            return Error(code=507, message=problem.message)
    return Error(code=problem.status, message=problem.message)


def _rpc_error(problem: Problem, error: Error) -> RpcError:
    match problem.cause:
        case PathExistsError():
            return RpcError(code="already_exists", message=error.message)
        case OverrunError():
            return RpcError(code="data_loss", message=error.message)
    return RpcError(code=_CODES.get(error.code, "internal"), message=error.message)


def stream_error(problem: Problem) -> RpcError:
    """What ends a stream that has failed."""
    if isinstance(problem.cause, SandboxNotFoundError):
        # Without the usual words, the client checks /health and then explains the kill itself.
        cause = problem.cause.cause or "it was killed"
        return RpcError(code="unavailable", message=f"the sandbox ended: {cause}")
    return _rpc_error(problem, _http_error(problem))


def _render_http(problem: Problem) -> web.Response:
    error = _http_error(problem)
    return json_response(error, error.code)


def _render_rpc(problem: Problem) -> web.Response:
    error = _http_error(problem)
    return json_response(error if error.code == 502 else _rpc_error(problem, error), error.code)


def find_token(request: web.Request) -> str | None:
    return request.headers.get(TOKEN_HEADER) or None


HTTP = Dialect(
    title="envd",
    version="0.1.3",
    find_key=find_token,
    security_schemes={"AccessTokenAuth": {"type": "apiKey", "in": "header", "name": TOKEN_HEADER}},
    error_model=Error,
    render_error=_render_http,
)
RPC = replace(HTTP, error_model=RpcError, render_error=_render_rpc)
