"""E2B's code interpreter API, on port 49999."""

import asyncio
import json
import socket
from contextlib import suppress
from typing import Any

from tornado import iostream, web

from .contexts import HOME, Context, Contexts, Refusal

PORT = 49999
MAX_REQUEST_BYTES = 100 << 20

_FIELDS = {"code": str, "context_id": str, "language": str, "cwd": str, "env_vars": dict}


class Handler(web.RequestHandler):
    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    def fields(self) -> dict[str, Any]:
        try:
            body = json.loads(self.request.body or "{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The request is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(400, "The request must be a JSON object")
        for name, kind in _FIELDS.items():
            if not isinstance(body.get(name), kind | None):
                raise Refusal(400, f"{name} must be {'text' if kind is str else 'an object'}")
        return body

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(value))

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        if isinstance(error, Refusal):
            self.set_status(error.status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(str(error).encode(errors="replace"))

    def log_exception(self, kind: Any, error: Any, traceback: Any) -> None:
        if not isinstance(error, Refusal):
            super().log_exception(kind, error, traceback)


class Health(Handler):
    def get(self) -> None:
        self.reply("OK")


class Execute(Handler):
    _streaming: asyncio.Task[None] | None = None
    _left = False

    async def post(self) -> None:
        body = self.fields()
        if body.get("code") is None:
            raise Refusal(400, "code is missing")
        if body.get("context_id") and body.get("language"):
            raise Refusal(400, "Give a context_id or a language, not both")
        env = body.get("env_vars") or {}
        for name, value in env.items():
            if not (isinstance(value, str) and name and "=" not in name) or "\0" in name + value:
                raise Refusal(400, f"{name[:100]!r} needs a name without '=', and text with no NUL")
        self._notice_lost_peer()
        if body.get("context_id"):
            context = self.contexts.get(body["context_id"])
        else:
            context = await self.contexts.default(body.get("language"))
        if not self._left:
            code = body["code"].removeprefix("\ufeff")  # It may have been read from a file.
            self._streaming = asyncio.create_task(self._stream(context, code, env))
            with suppress(asyncio.CancelledError, iostream.StreamClosedError):
                await self._streaming

    def on_connection_close(self) -> None:
        self._left = True
        if self._streaming:
            self._streaming.cancel()

    async def _stream(self, context: Context, code: str, env: dict[str, str]) -> None:
        async def send(event: dict[str, Any]) -> None:
            self.write(json.dumps(event) + "\n")
            await self.flush()

        self.set_header("Content-Type", "application/x-ndjson")
        await context.execute(code, env, send)

    def _notice_lost_peer(self) -> None:
        """A fork inherits this connection, but not its other end. A probe gets a reset."""
        if connection := self.request.connection.stream.socket:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 127)


class AllContexts(Handler):
    def get(self) -> None:
        self.reply([context.describe() for context in self.contexts.all()])

    async def post(self) -> None:
        body = self.fields()
        context = await self.contexts.create(body.get("language"), body.get("cwd") or HOME)
        self.reply(context.describe())


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        await self.contexts.remove(context_id)
        self.reply(None)


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await self.contexts.get(context_id).restart()
        self.reply(None)


async def main() -> None:
    contexts = Contexts()
    await contexts.default("python")
    contexts.reserve_default("javascript")
    routes = {
        "/health": Health,
        "/execute": Execute,
        "/contexts": AllContexts,
        "/contexts/([^/]+)": OneContext,
        "/contexts/([^/]+)/restart": Restart,
    }
    handlers = [(path, handler, {"contexts": contexts}) for path, handler in routes.items()]
    application = web.Application(handlers, log_function=lambda _: None)
    application.listen(PORT, "127.0.0.1", max_body_size=MAX_REQUEST_BYTES)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
