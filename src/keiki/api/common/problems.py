"""Every way a request can fail, reduced to what a dialect needs to word its error."""

import logging
from dataclasses import dataclass

from aiohttp import web
from aiohttp.http import HttpProcessingError

from keiki.core import RateLimitedError
from keiki.errors import (
    CapacityError,
    ConflictError,
    ForbiddenError,
    InvalidError,
    KeikiError,
    NotFoundError,
    UnauthenticatedError,
)

log = logging.getLogger(__name__)

_STATUSES: dict[type[BaseException], int] = {
    InvalidError: 400,
    UnauthenticatedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    RateLimitedError: 429,
    CapacityError: 503,
}


class StatusError(KeikiError):
    """A refusal that only HTTP has a word for, such as 426 or 501."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Problem:
    request: web.Request
    status: int
    message: str
    cause: BaseException
    """For a dialect that tells failures apart more finely than by status."""
    headers: dict[str, str]


def problem_of(error: BaseException, request: web.Request) -> Problem:
    """Describe a failure. An unexpected one is logged, and its details are kept from the client."""

    def problem(status: int, message: str, headers: dict[str, str] | None = None) -> Problem:
        return Problem(request, status, message, error, headers or {})

    if isinstance(error, StatusError):
        return problem(error.status, error.message)
    if isinstance(error, KeikiError):
        status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)
        if status == 500:
            log.error("%s %r failed: %s", request.method, request.path, error.message)
        message = f"{error.message} ({error.hint})" if error.hint else error.message
        headers = _rate_headers(error) if isinstance(error, RateLimitedError) else {}
        return problem(status, message, headers)
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = ", ".join(sorted(error.allowed_methods))
        message = f"method {request.method} is not allowed here; use {allowed}"
        return problem(405, message, {"Allow": allowed})
    if isinstance(error, web.HTTPNotFound):
        return problem(404, f"no such route: {request.method} {request.raw_path!a:.200}")
    if isinstance(error, web.HTTPError):
        return problem(error.status, error.text or error.reason)
    if isinstance(error, web.RequestPayloadError | HttpProcessingError):
        cause = " ".join(str(error).split())
        return problem(400, f"the request body cannot be read: {cause!a:.200}")
    log.error("%s %r failed", request.method, request.path, exc_info=error)
    return problem(500, "internal error; the server's log has the details")


def _rate_headers(error: RateLimitedError) -> dict[str, str]:
    return {
        "Retry-After": str(error.retry_after),
        "RateLimit-Limit": str(error.limit),
        "RateLimit-Remaining": str(error.remaining),
        "RateLimit-Reset": str(error.reset),
    }
