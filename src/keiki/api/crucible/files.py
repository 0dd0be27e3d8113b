"""Push a tar into a sandbox, and read a file out of one. Both stream."""

from typing import Annotated

from aiohttp import web
from pydantic import AfterValidator, BaseModel, Field

from keiki.api.common import Call, RouteTable
from keiki.api.crucible.dialect import SandboxId
from keiki.api.crucible.fields import GUEST_USER, OCTET_STREAM, ByteLimit
from keiki.core import Operation
from keiki.core.agent import Unpacked

routes = RouteTable()

_PATH = "/sandboxes/{id}/files"
_ERRORS = (404, 409, 503)


def _check_absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("it must be absolute")
    return path


class PushQuery(BaseModel):
    path: Annotated[str, AfterValidator(_check_absolute)] = Field(examples=["/tmp"])


class ReadQuery(PushQuery):
    max_bytes: ByteLimit | None = Field(None, description="Without it, the whole file is sent.")


@routes.add("POST", _PATH, verb=Operation.EXEC, errors=_ERRORS, consumes="application/x-tar")
async def push_files(call: Call, sandbox_id: SandboxId, query: PushQuery) -> Unpacked:
    """Unpack an uncompressed tar into a folder, which is made if it is missing."""
    sandbox, agent = await call.core.agent(call.caller, sandbox_id, Operation.EXEC)
    pushed = await agent.unpack_tar(query.path, call.request.content.iter_any(), user=GUEST_USER)
    event = f"cp: wrote {pushed.files} file(s), {pushed.bytes} bytes to {query.path}"
    call.core.log(sandbox, "exec", "event", event)
    return pushed


@routes.add("GET", _PATH, verb=Operation.READ, errors=_ERRORS, produces=OCTET_STREAM)
async def read_file(call: Call, sandbox_id: SandboxId, query: ReadQuery) -> web.StreamResponse:
    """Send a file's bytes."""
    _, agent = await call.core.agent(call.caller, sandbox_id, Operation.READ)
    response = web.StreamResponse(headers={"Content-Type": OCTET_STREAM})
    async with await agent.read_file(query.path, user=GUEST_USER, limit=query.max_bytes) as content:
        await response.prepare(call.request)
        async for chunk in content:
            await response.write(chunk)
    return response
