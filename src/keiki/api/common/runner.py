"""Runs a listener. Malformed HTTP reaches no middleware, so it is answered here."""

from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import LineTooLong

from keiki.api.common.dialect import Dialect
from keiki.api.common.problems import StatusError, problem_of

DIALECT = web.AppKey("dialect", Dialect)

MAX_LINE_BYTES = 32 << 10
"""A path of 4096 bytes triples when it is quoted into a query."""
_CONNECTION_SETTINGS: dict[str, Any] = {
    "access_log": None,
    # E2B's clients keep idle connections for 300 s and do not replay a dropped request.
    "keepalive_timeout": 620,
    # Handlers decode with `body_chunks`, and a body on its way to a guest's port stays as it is.
    "auto_decompress": False,
    # The listener refuses a long URL itself where it can, since only it knows the route's dialect.
    "max_line_size": 8 * MAX_LINE_BYTES,
    "max_field_size": MAX_LINE_BYTES,
}


class Runner(web.AppRunner):
    async def _make_server(self) -> web.Server:
        return _Server(await super()._make_server(), self.app[DIALECT])


class _Server(web.Server):
    def __init__(self, plain: web.Server, dialect: Dialect) -> None:
        async def handle(request: Any) -> web.StreamResponse:
            try:
                return await plain.request_handler(request)
            except web.HTTPExpectationFailed:
                error = StatusError(417, "the Expect header can only be 100-continue")
                return dialect.render_error(problem_of(error, request))

        # A dropped client cancels its handler, which is how its command or its fork is undone.
        super().__init__(handle, request_factory=plain.request_factory, handler_cancellation=True)
        self._dialect = dialect

    def __call__(self) -> web.RequestHandler:
        connection = _Connection(self, loop=self._loop, **_CONNECTION_SETTINGS)
        connection.dialect = self._dialect
        return connection


class _Connection(web.RequestHandler):
    dialect: Dialect

    def handle_error(
        self,
        request: Any,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError) or request.writer.output_size:
            return super().handle_error(request, status, exc, message)
        # The parser's message goes on to quote the request, which may hold a key.
        cause = exc.message.partition(":")[0].strip()
        if isinstance(exc, LineTooLong):
            cause = f"its URL or a header is longer than the limit of {MAX_LINE_BYTES} bytes"
        error = StatusError(400, f"the HTTP request is malformed: {cause!s:.200}")
        response = self.dialect.render_error(problem_of(error, request))
        response.force_close()
        return response
