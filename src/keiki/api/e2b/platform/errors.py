"""The platform API's key and its wording of failures."""

from aiohttp import web

from keiki.api.common import Dialect, Problem, bearer_token, json_response
from keiki.api.e2b.wire import Error
from keiki.core import SandboxNotFoundError, TeamLimitError
from keiki.core.agent import AgentTimeoutError
from keiki.errors import CapacityError, UnauthenticatedError


def find_key(request: web.Request) -> str | None:
    return request.headers.get("X-API-Key") or bearer_token(request)


def error_of(problem: Problem, *, failure_code: str = "internal_server_error") -> Error:
    """`failure_code` is the `error_code` of a 500."""
    match problem.cause:
        case UnauthenticatedError() if find_key(problem.request) is None:
            return Error(code=401, message="authorization header is missing")
        case SandboxNotFoundError(sandbox_id=sandbox_id):
            message = f"Sandbox \"{sandbox_id}\" doesn't exist or you don't have access to it"
            return Error(code=404, message=message)
        case TeamLimitError():
            return Error(code=429, message=problem.message)
        case AgentTimeoutError():
            return Error(code=503, message=problem.message)
        case CapacityError():
            error_code = "sandbox_capacity_unavailable"
            return Error(code=503, message=problem.message, error_code=error_code)
    if problem.status == 500:
        return Error(code=500, message=problem.message, error_code=failure_code)
    return Error(code=problem.status, message=problem.message)


def _render(problem: Problem) -> web.Response:
    error = error_of(problem)
    return json_response(error, error.code)


PLATFORM = Dialect(
    title="Keiki's E2B API",
    version="0.1.0",
    find_key=find_key,
    security_schemes={"ApiKeyAuth": {"type": "apiKey", "in": "header", "name": "X-API-Key"}},
    error_model=Error,
    render_error=_render,
    sends_nulls=True,
)
