"""Map, whose results are streamed as lines of JSON."""

import asyncio
import binascii
import json
from typing import Annotated, Self

import pybase64
from aiohttp import web
from pydantic import Field, model_validator

from keiki.api.common import Call, RouteTable, problem_of
from keiki.api.e2b.platform import views
from keiki.api.e2b.platform.errors import error_of
from keiki.api.e2b.platform.requests import CopyRequest, Input, SandboxId, Seconds
from keiki.core import Operation
from keiki.core.agent import Command
from keiki.core.branching import Keep, Task, TaskResult
from keiki.core.limits import MAX_FORK_COUNT
from keiki.errors import InvalidError, KeikiError

routes = RouteTable()

_LINES = "application/x-ndjson"
_MAX_BODY_BYTES = 64 << 20
_MAX_FILES = 10_000
_KEEPALIVE_SECONDS = 15


class TaskFile(Input):
    path: str = Field(min_length=1, max_length=4096)
    content: str | None = None
    base64: str | None = None

    @model_validator(mode="after")
    def _has_one_content(self) -> Self:
        if (self.content is None) == (self.base64 is None):
            raise ValueError("a file takes either content or base64")
        return self

    def data(self) -> bytes:
        if self.content is not None:
            return self.content.encode()
        try:
            return pybase64.b64decode("".join((self.base64 or "").split()), validate=True)
        except (binascii.Error, ValueError):
            raise InvalidError(f"The base64 of {self.path!r:.300} is not valid") from None


class _Step(CopyRequest):
    cmd: str | None = None
    cwd: str | None = None


class MapTask(_Step):
    files: list[TaskFile] = Field([], max_length=_MAX_FILES)


class MapRequest(_Step):
    tasks: list[MapTask] = Field(min_length=1, max_length=MAX_FORK_COUNT)
    user: str | None = None
    keep: Keep = "none"
    command_timeout: Annotated[Seconds, Field(ge=1)] = 60
    timeout: Seconds = 300
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")


@routes.add(
    "POST",
    "/sandboxes/{sandboxID}/map",
    verb=Operation.FORK,
    errors=(404, 409, 503),
    produces=_LINES,
    max_body=_MAX_BODY_BYTES,
)
async def map_sandbox(call: Call, sandbox_id: SandboxId, body: MapRequest) -> web.StreamResponse:
    """Run each task in a fork of its own. The reply has a line for each, as it finishes."""
    tasks = [_task(body, index) for index in range(len(body.tasks))]
    running = call.core.mapper.run(call.caller, sandbox_id, tasks, body.keep, body.timeout)
    async with running as results:
        response = web.StreamResponse(headers={"Content-Type": _LINES})
        await response.prepare(call.request)
        while results:
            try:
                async with asyncio.timeout(_KEEPALIVE_SECONDS):
                    result = await results.next()
            except TimeoutError:
                await response.write(b"\n")
                continue
            line = json.dumps(_line(call, result)).encode()
            if result.kept:
                await call.core.flush()
            await response.write(line + b"\n")
    return response


def _task(body: MapRequest, index: int) -> Task:
    task = body.tasks[index]
    if not (cmd := task.cmd or body.cmd):
        raise InvalidError(f"Task {index} has no cmd, and neither has the request")
    egress = body.allow_internet_access
    return Task(
        task.spec(body, egress=body.keep != "none" if egress is None else egress),
        {file.path: file.data() for file in task.files},
        Command(
            ("/bin/bash", "-l", "-c", cmd),
            cwd=task.cwd or body.cwd,
            user=body.user,
            timeout=body.command_timeout,
        ),
    )


def _line(call: Call, result: TaskResult) -> dict[str, object]:
    outcome, line = result.outcome, dict[str, object](index=result.index)
    if outcome is None:
        return line | {"status": "cancelled"}
    if isinstance(outcome, KeikiError):
        error = error_of(problem_of(outcome, call.request)).model_dump(exclude_none=True)
        return line | {"status": "error", "error": error}
    exit = outcome.exit
    line |= {
        "status": "timed_out" if exit.timed_out else "failed" if exit.code else "succeeded",
        "exitCode": exit.code,
        "stdout": outcome.stdout.decode(errors="replace"),
        "stderr": outcome.stderr.decode(errors="replace"),
        "durationMs": exit.duration_ms,
    }
    if result.kept:
        line["sandbox"] = views.connectable(call, result.kept)
    return line
