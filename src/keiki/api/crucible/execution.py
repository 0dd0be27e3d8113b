"""exec in its three forms: one-shot, on a hijacked connection, and over a WebSocket.

Each starts the command with `kill_on_close`, so leaving its stream early kills its process group.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal

from aiohttp import WSCloseCode, WSMsgType, web
from pydantic import BaseModel, Field, TypeAdapter

from keiki.api.common import (
    MAX_JSON_BYTES,
    Call,
    Parts,
    RouteTable,
    StatusError,
    parse_json,
    write_parts,
)
from keiki.api.common.hijack import hijacked, input_held
from keiki.api.crucible import frames
from keiki.api.crucible.dialect import SandboxId
from keiki.api.crucible.fields import (
    GUEST_USER,
    OCTET_STREAM,
    Argv,
    Environment,
    Timeout,
    positive,
    working_directory,
)
from keiki.api.crucible.results import ExecResult
from keiki.core import Operation
from keiki.core.agent import (
    Agent,
    AgentError,
    Command,
    InputClosedError,
    Output,
    ProcessNotFoundError,
    ProcessStream,
)
from keiki.errors import InvalidError, KeikiError

routes = RouteTable()

Send = Callable[[bytes], Awaitable[None]]

_FIRST_MESSAGE_SECONDS = 30
_MAX_CLOSE_REASON_BYTES = 123


class ExecRequest(BaseModel):
    cmd: Argv
    env: Environment | None = None
    cwd: str | None = None
    timeout_s: Timeout | None = None


class ExecQuery(BaseModel):
    stdin: Literal["0", "1"] = Field("0", description="1 turns the connection into raw frames.")


_EXEC_REQUEST = TypeAdapter(ExecRequest)


@routes.add(
    "POST",
    "/sandboxes/{id}/exec",
    verb=Operation.EXEC,
    errors=(404, 409, 502, 503),
    produces=OCTET_STREAM,
)
async def exec_command(
    call: Call, sandbox_id: SandboxId, query: ExecQuery, body: ExecRequest
) -> web.StreamResponse:
    """Run a command as root, with no shell, and stream its output and its result as frames."""
    if query.stdin == "1":
        return await _exec_hijacked(call, sandbox_id, body)
    _, agent = await call.core.agent(call.caller, sandbox_id, Operation.EXEC)
    response = web.StreamResponse(headers={"Content-Type": OCTET_STREAM})
    try:
        process = await agent.start(_command(call, body, stdin=False))
    except KeikiError as error:
        return web.Response(body=_failure(error), content_type=OCTET_STREAM)
    async with process:
        await response.prepare(call.request)
        await response.write_eof(await _relay_output(process, partial(write_parts, call.request)))
    return response


async def _exec_hijacked(call: Call, sandbox_id: str, request: ExecRequest) -> web.StreamResponse:
    with input_held(call.request):
        _, agent = await call.core.agent(call.caller, sandbox_id, Operation.EXEC)
        process = await _start_interactive(call, agent, request)
    if isinstance(process, bytes):
        async with hijacked(call.request) as connection:
            await connection.send(process)
    else:
        async with process, hijacked(call.request) as connection:
            await _converse(agent, process, connection.received(), connection.send)
    return web.Response()  # aiohttp wants one, and finds the connection closed.


@routes.add(
    "GET", "/sandboxes/{id}/exec", verb=Operation.EXEC, status=101, errors=(404, 409, 426, 503)
)
async def exec_over_websocket(call: Call, sandbox_id: SandboxId) -> web.StreamResponse:
    """Run a command over a WebSocket: first the request as JSON, then frames both ways."""
    await call.core.agent(call.caller, sandbox_id, Operation.EXEC)
    # aiohttp refuses a message that reaches its limit.
    socket = web.WebSocketResponse(max_msg_size=MAX_JSON_BYTES + 1, compress=False)
    if not socket.can_prepare(call.request).ok:
        raise StatusError(426, "this route needs a WebSocket upgrade; POST runs a command too")
    await socket.prepare(call.request)
    try:
        request = await _first_message(socket)
        # The sandbox may have slept and woken while the client was silent.
        _, agent = await call.core.agent(call.caller, sandbox_id, Operation.EXEC)
        process = await _start_interactive(call, agent, request)
    except KeikiError as error:
        bad_request = isinstance(error, InvalidError)
        code = WSCloseCode.POLICY_VIOLATION if bad_request else WSCloseCode.INTERNAL_ERROR
        reason = error.message.encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
        await socket.close(code=code, message=reason.encode())
        return socket
    if isinstance(process, bytes):
        await socket.send_bytes(process)
    else:
        async with process:
            await _converse(agent, process, _binary_messages(socket), socket.send_bytes)
    await socket.close()
    return socket


async def _first_message(socket: web.WebSocketResponse) -> ExecRequest:
    try:
        async with asyncio.timeout(_FIRST_MESSAGE_SECONDS):
            message = await socket.receive()
    except TimeoutError:
        raise InvalidError(f"no request came within {_FIRST_MESSAGE_SECONDS} s") from None
    if message.type is WSMsgType.TEXT:
        return parse_json(message.data.encode(), _EXEC_REQUEST)
    if message.type is WSMsgType.BINARY:
        return parse_json(message.data, _EXEC_REQUEST)
    raise InvalidError("the first message must be the request, as JSON")


async def _binary_messages(socket: web.WebSocketResponse) -> AsyncIterator[bytes]:
    async for message in socket:
        if message.type is WSMsgType.TEXT:
            raise InvalidError("frames must come in binary messages")
        if message.type is WSMsgType.BINARY:
            yield message.data


def _command(call: Call, request: ExecRequest, *, stdin: bool) -> Command:
    return Command(
        request.cmd,
        env=request.env or {},
        cwd=working_directory(request.cwd),
        user=GUEST_USER,
        stdin=stdin,
        timeout=call.caller.command_timeout(positive(request.timeout_s)),
        kill_on_close=True,
    )


async def _start_interactive(
    call: Call, agent: Agent, request: ExecRequest
) -> ProcessStream | bytes:
    """The running command, or the exit frame of one that could not start."""
    try:
        return await agent.start(_command(call, request, stdin=True))
    except AgentError as error:
        raise StatusError(502, error.message) from error
    except KeikiError as error:
        return _failure(error)


async def _converse(
    agent: Agent, process: ProcessStream, received: AsyncIterator[bytes], send: Send
) -> None:
    """Relay both ways, until the command ends or the client leaves or breaks the framing."""
    output = asyncio.create_task(_relay_output(process, lambda parts: send(b"".join(parts))))
    stdin = asyncio.create_task(_relay_input(agent, process.pid, received))
    try:
        await asyncio.wait((output, stdin), return_when=asyncio.FIRST_COMPLETED)
        last_frame = (output if output.done() else stdin).result()
    finally:
        output.cancel()
        stdin.cancel()
        process.close()
        await asyncio.gather(output, stdin, return_exceptions=True)
    if last_frame is not None:
        await send(last_frame)


async def _relay_output(process: ProcessStream, send: Callable[[Parts], Awaitable[None]]) -> bytes:
    """Send the output, and return the exit frame with the output that came with it."""
    arrived: list[bytes | memoryview] = []
    try:
        while isinstance(item := await anext(process), Output):
            kind = frames.STDERR if item.channel == "stderr" else frames.STDOUT
            arrived += frames.pieces(kind, item.view)
            if not process.ready:
                await send(arrived)
                arrived.clear()
    except KeikiError as error:
        return _failure(error)
    return b"".join((*arrived, _exit_frame(ExecResult.of(item))))


async def _relay_input(agent: Agent, pid: int, received: AsyncIterator[bytes]) -> bytes | None:
    """Return None once the client has left, or an exit frame that says what went wrong."""
    parser = frames.FrameParser()
    try:
        async for data in received:
            for kind, payload in parser.feed(data):
                # A command may stop reading, or end, while input is still on its way.
                with suppress(InputClosedError, ProcessNotFoundError):
                    if kind == frames.STDIN:
                        await agent.send_input(pid, payload)
                    elif kind == frames.STDIN_CLOSE:
                        await agent.close_stdin(pid)
    except KeikiError as error:
        return _failure(error)
    return None


def _failure(error: KeikiError) -> bytes:
    return _exit_frame(ExecResult.failure(error.message))


def _exit_frame(result: ExecResult) -> bytes:
    return frames.frame(frames.EXIT, result.model_dump_json(exclude_none=True).encode())
