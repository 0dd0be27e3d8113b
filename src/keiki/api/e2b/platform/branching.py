"""Rollback, promote, diff and lineage."""

from datetime import datetime
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from keiki.api.common import Call, RouteTable
from keiki.api.e2b.platform import views
from keiki.api.e2b.platform.requests import Input, SandboxId
from keiki.api.e2b.wire import moment
from keiki.core import Operation, Sandbox, State
from keiki.core.branching import Difference, DiffQuery, Node

routes = RouteTable()

_ONE = "/sandboxes/{sandboxID}"
_PATCH = "text/x-diff"

Reference = Annotated[str, Field(min_length=1, max_length=512)]
"""A sandbox's ID, or a snapshot's ID or name."""


class RollbackRequest(Input):
    snapshot_id: Reference = Field(alias="snapshotID")


class DiffRequest(Input):
    against: Reference | None = None
    path: str = Field("/", pattern="^/", max_length=4096)
    exclude: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=256),
        BeforeValidator(lambda text: text.split(",")),
    ] = Field([])
    format: Literal["json", "patch"] = "json"


class LineageQuery(Input):
    disk: bool = True


class KillTreeQuery(Input):
    keep_root: bool = False
    snapshots: bool = False


class LineageNode(TypedDict):
    id: str
    kind: Literal["sandbox", "snapshot"]
    parentID: str | None
    state: Literal["running", "paused", "stored"]
    name: str | None
    templateID: str
    createdAt: datetime
    metadata: dict[str, str]
    privateMemoryBytes: int
    sharedMemoryBytes: int
    diskBytes: int | None


class KilledTree(TypedDict):
    sandboxes: list[str]
    snapshots: list[str]


@routes.add("POST", f"{_ONE}/rollback", verb=Operation.FORK, status=204, errors=(404, 409, 503))
async def roll_back_sandbox(call: Call, sandbox_id: SandboxId, body: RollbackRequest) -> None:
    """Return its memory and files to a snapshot's. A failure leaves it as it was."""
    await call.core.replacer.rollback(call.caller, sandbox_id, body.snapshot_id)


@routes.add("POST", f"{_ONE}/promote", verb=Operation.FORK, errors=(404, 409, 503))
async def promote_sandbox(call: Call, sandbox_id: SandboxId) -> views.Sandbox:
    """Make a fork take over its parent's ID, tokens and ports. The reply is the parent."""
    return views.connectable(call, await call.core.replacer.promote(call.caller, sandbox_id))


@routes.add("GET", f"{_ONE}/diff", verb=Operation.EXEC, errors=(404, 409, 503), produces=_PATCH)
async def diff_sandbox(
    call: Call, sandbox_id: SandboxId, query: DiffRequest
) -> list[Difference] | web.Response:
    """How its files differ from a snapshot's, a sandbox's, or those that it started with."""
    wanted = DiffQuery(query.against, query.path, query.exclude)
    if query.format == "json":
        return await call.core.diffs.changes(call.caller, sandbox_id, wanted)
    patch = await call.core.diffs.patch(call.caller, sandbox_id, wanted)
    headers = {"X-Content-Type-Options": "nosniff"}
    return web.Response(body=patch, content_type=_PATCH, headers=headers)


@routes.add("GET", "/lineage", verb=Operation.READ)
async def list_lineage(call: Call, query: LineageQuery) -> list[LineageNode]:
    """The team's sandboxes and snapshots, each parent before its children."""
    return list(map(_node, await call.core.lineage.nodes(call.caller, None, disk=query.disk)))


@routes.add("GET", "/lineage/{nodeID}", verb=Operation.READ, errors=(404,))
async def get_lineage(call: Call, root: Reference, query: LineageQuery) -> list[LineageNode]:
    """A sandbox or a snapshot, and its descendants."""
    return list(map(_node, await call.core.lineage.nodes(call.caller, root, disk=query.disk)))


@routes.add("DELETE", "/lineage/{nodeID}", verb=Operation.DELETE, errors=(404,))
async def kill_tree(call: Call, root: Reference, query: KillTreeQuery) -> KilledTree:
    """Kill a sandbox and its descendants. Snapshots stay unless `snapshots` is set."""
    sandboxes, snapshots = await call.core.lineage.kill(
        call.caller, root, keep_root=query.keep_root, snapshots=query.snapshots
    )
    return {"sandboxes": sandboxes, "snapshots": snapshots}


def _node(node: Node) -> LineageNode:
    record = node.record
    view: LineageNode = {
        "id": record.id,
        "kind": "snapshot",
        "parentID": node.parent_id,
        "state": "stored",
        "name": None,
        "templateID": record.root_template,
        "createdAt": moment(record.created_at),
        "metadata": {},
        "privateMemoryBytes": node.private_bytes,
        "sharedMemoryBytes": node.shared_bytes,
        "diskBytes": node.disk_bytes,
    }
    if isinstance(record, Sandbox):
        view["kind"], view["metadata"] = "sandbox", dict(record.metadata)
        view["state"] = "paused" if record.state.listed_as is State.PAUSED else "running"
    elif record.name:
        view["name"] = record.reference
    return view
