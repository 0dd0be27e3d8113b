"""Takes guests' traffic before the API sees it, and decides whether it may enter."""

import asyncio
import re

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from keiki.api.common import CORE, problem_of
from keiki.api.ingress.addressing import Target, is_for_guest, target_of
from keiki.api.ingress.door import Door
from keiki.api.ingress.headers import ACCESS_TOKEN, TRAFFIC_TOKEN
from keiki.api.ingress.relay import Exchange, keep_untyped
from keiki.core import Core, Operation, SandboxNotFoundError, StateError
from keiki.errors import ForbiddenError, KeikiError
from keiki.network.guest import OpenSocket
from keiki.network.link import Link

INTERPRETER_PORT = 49999
# E2B's code interpreter client sends its access token with /execute only.
_OPEN_TO_ALL = re.compile(r"/health|/contexts(?:/[\w-]+(?:/restart)?)?")
_GUEST_FAILURES = (
    aiohttp.ClientError,
    asyncio.IncompleteReadError,
    asyncio.LimitOverrunError,
    OSError,
    ValueError,
)


def install(app: web.Application) -> None:
    front = _Front(app[CORE])
    app.middlewares.insert(0, front.take)
    app.on_response_prepare.append(keep_untyped)
    app.on_cleanup.append(front.close)


class _Front:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._doors: dict[Link, Door] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @web.middleware
    async def take(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_for_guest(request):
            return await handler(request)
        if request.method == "CONNECT":
            return _failure(405, "A sandbox's ports take no CONNECT requests")
        try:
            target = target_of(request)
            exchange = await self._admit(request, target)
        except SandboxNotFoundError:
            return _failure(502, "The sandbox was not found")
        except StateError as error:
            return _failure(502, f"The sandbox was not found running: it is {error.state}")
        except KeikiError as error:
            problem = problem_of(error, request)
            return _failure(problem.status, problem.message)
        try:
            with self._core.serving_port(target.sandbox_id):
                return await exchange.run()
        except (aiohttp.ClientConnectorError, ConnectionRefusedError) as error:
            if isinstance(error, aiohttp.ClientSSLError):
                return _failure(502, f"The sandbox's port {target.port} does not speak TLS")
            return _failure(502, f"The sandbox is running but port {target.port} is not open")
        except _GUEST_FAILURES:
            if request.writer.output_size and request.transport:
                request.transport.abort()  # A cut stream must not look like a complete one.
            return _failure(502, f"The sandbox's port {target.port} gave no whole HTTP reply")

    async def close(self, app: web.Application) -> None:
        for link in list(self._doors):
            self._shut(link)
        await asyncio.gather(*self._closing)

    async def _admit(self, request: web.Request, target: Target) -> Exchange:
        if not target.own_origin and "Sec-Fetch-Site" in request.headers:
            raise ForbiddenError(
                "a browser reaches a sandbox's port only at that port's own host",
                hint="use the name that get_host gives",
            )
        if target.port == INTERPRETER_PORT and not _OPEN_TO_ALL.fullmatch(request.rel_url.raw_path):
            token = request.headers.get(ACCESS_TOKEN)
            await self._core.enter(target.sandbox_id, token, Operation.EXEC)
        token = request.headers.get(TRAFFIC_TOKEN)
        sandbox, link, open_socket = await self._core.enter_ports(target.sandbox_id, token)
        return Exchange(request, target, sandbox, self._door(link, open_socket))

    def _door(self, link: Link, open_socket: OpenSocket) -> Door:
        if link.closed:  # The machine has just ended, and nothing would shut a new door.
            raise SandboxNotFoundError(link.sandbox_id)
        if link not in self._doors:
            self._doors[link] = Door(open_socket, loopback=link.network.ingress.loopback)
            link.on_close.append(lambda: self._shut(link))
        return self._doors[link]

    def _shut(self, link: Link) -> None:
        if door := self._doors.pop(link, None):
            self._closing.add(task := asyncio.create_task(door.close()))
            task.add_done_callback(self._closing.discard)


def _failure(status: int, message: str) -> web.Response:
    return web.json_response({"code": status, "message": message}, status=status)
