"""The process.Process service."""

import json
import signal
from collections.abc import AsyncGenerator
from itertools import groupby

from aiohttp import web
from pybase64 import b64encode
from pydantic import TypeAdapter

from keiki.api.common import RouteTable, StatusError
from keiki.api.e2b.envd import errors, messages, rpc
from keiki.api.e2b.envd.access import Visit
from keiki.api.e2b.envd.framing import Payload
from keiki.api.e2b.envd.messages import Empty
from keiki.core.agent import Command, Exit, Output, ProcessStream, Selector, TerminalSize
from keiki.errors import InvalidError

calls = RouteTable(errors.RPC)
streams = RouteTable(errors.HTTP)

_SERVICE = "/process.Process"
_MAX_INPUT_MESSAGE_BYTES = 32 << 20
_START = TypeAdapter(messages.StartRequest)
_CONNECT = TypeAdapter(messages.ProcessRequest)
_INPUT = TypeAdapter(messages.StreamInputRequest)


def _size(pty: messages.Pty) -> TerminalSize:
    return TerminalSize(cols=pty.size.cols, rows=pty.size.rows)


def _end_event(exit: Exit) -> bytes:
    if exit.signal is None:
        status = f"exit status {exit.code}"
    else:
        known = 0 < exit.signal < signal.NSIG and signal.strsignal(exit.signal)
        status = f"signal: {known or exit.signal}".lower()
    end = {"exitCode": exit.code, "exited": exit.signal is None, "status": status}
    if exit.code:
        end["error"] = f"{status} (out of memory)" if exit.oom_killed else status
    return json.dumps({"event": {"end": end}}).encode()


async def _events(
    visit: Visit, stream: ProcessStream, timeout: float | None, *, owner: bool
) -> AsyncGenerator[Payload, None]:
    yield b'{"event":{"start":{"pid":%d}}}' % stream.pid
    arrived: list[Output] = []
    async for item in rpc.with_keepalives(visit.request, stream, timeout):
        if isinstance(item, Output):
            arrived.append(item)
            if stream.ready:
                continue
        # What arrived together leaves as one event, which also spares the client.
        for channel, pieces in groupby(arrived, lambda piece: piece.channel):
            views = [piece.view for piece in pieces]
            data = b64encode(b"".join(views) if views[1:] else views[0])
            yield b'{"event":{"data":{"%b":"' % channel.encode(), data, b'"}}}'
        arrived.clear()
        if isinstance(item, Output):
            continue
        if item is None:
            yield b'{"event":{"keepalive":{}}}'
        elif item.timed_out and owner:
            raise StatusError(504, "the command ran past its timeout and was killed")
        else:
            yield _end_event(item)


@rpc.streaming(streams, f"{_SERVICE}/Start")
async def start_process(visit: Visit) -> web.StreamResponse:
    """Start a command and stream its events. The call's timeout kills it; a disconnect does not."""

    async def replies() -> AsyncGenerator[Payload, None]:
        message = await rpc.only_message(visit.request, _START)
        config = message.process
        command = Command(
            argv=[config.cmd, *config.args],
            env=config.envs,
            cwd=config.cwd or None,
            user=visit.user,
            stdin=message.pty is None and message.stdin is not False,
            terminal=_size(message.pty) if message.pty else None,
            tag=message.tag,
            timeout=visit.caller.command_timeout(rpc.timeout_of(visit.request)),
        )
        async with await visit.agent.start(command) as stream:
            async for event in _events(visit, stream, None, owner=True):
                yield event

    return await rpc.respond(visit, replies())


@rpc.streaming(streams, f"{_SERVICE}/Connect")
async def connect_process(visit: Visit) -> web.StreamResponse:
    """Stream a command's events, from the first output that nobody has received."""

    async def replies() -> AsyncGenerator[Payload, None]:
        message = await rpc.only_message(visit.request, _CONNECT)
        timeout = rpc.timeout_of(visit.request)
        async with await visit.agent.attach(message.process.key) as stream:
            async for event in _events(visit, stream, timeout, owner=False):
                yield event

    return await rpc.respond(visit, replies())


@rpc.streaming(streams, f"{_SERVICE}/StreamInput")
async def stream_input(visit: Visit) -> web.StreamResponse:
    """Feed a command in order: a `start` message names it, and `data` messages follow."""

    async def replies() -> AsyncGenerator[Payload, None]:
        process = None
        async for message in rpc.messages(visit.request, _INPUT, _MAX_INPUT_MESSAGE_BYTES):
            if message.start:
                process = message.start.process.key
            elif message.data:
                if process is None:
                    raise InvalidError("the stream must open with a start message")
                await _send(visit, process, message.data.input)
        yield b"{}"

    return await rpc.respond(visit, replies())


async def _send(visit: Visit, process: Selector, input: messages.ProcessInput) -> None:
    await visit.agent.send_input(process, input.stdin or input.pty or b"")


@rpc.unary(calls, f"{_SERVICE}/SendInput", max_body=_MAX_INPUT_MESSAGE_BYTES)
async def send_input(visit: Visit, body: messages.SendInputRequest) -> Empty:
    """Write to a command's stdin or terminal."""
    await _send(visit, body.process.key, body.input)
    return Empty()


@rpc.unary(calls, f"{_SERVICE}/CloseStdin")
async def close_stdin(visit: Visit, body: messages.ProcessRequest) -> Empty:
    """Send end of file to a command that has no terminal."""
    await visit.agent.close_stdin(body.process.key)
    return Empty()


@rpc.unary(calls, f"{_SERVICE}/SendSignal")
async def send_signal(visit: Visit, body: messages.SendSignalRequest) -> Empty:
    """Signal a command and its process group. SIGINT is Keiki's addition."""
    given = body.signal
    number = given if isinstance(given, int) else signal.Signals[given.removeprefix("SIGNAL_")]
    await visit.agent.signal(body.process.key, int(number))
    return Empty()


@rpc.unary(calls, f"{_SERVICE}/Update")
async def update_process(visit: Visit, body: messages.UpdateRequest) -> Empty:
    """Resize a command's terminal."""
    if body.pty:
        await visit.agent.resize(body.process.key, _size(body.pty))
    return Empty()


@rpc.unary(calls, f"{_SERVICE}/List")
async def list_processes(visit: Visit, body: Empty) -> messages.ProcessList:
    """The commands that are still running."""
    return messages.ProcessList(
        processes=[
            messages.ProcessInfo(
                pid=process.pid,
                tag=process.tag,
                config=messages.ProcessConfig(
                    cmd="".join(process.argv[:1]),
                    args=process.argv[1:],
                    envs=process.env,
                    cwd=process.cwd,
                ),
            )
            for process in await visit.agent.list_processes()
        ]
    )
