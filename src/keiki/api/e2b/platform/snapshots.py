"""Taking and listing snapshots. Clients find and delete them as templates."""

from typing_extensions import TypedDict

from keiki.api.common import Call, Reply, RouteTable
from keiki.api.e2b.platform import requests, views
from keiki.api.e2b.platform.requests import SandboxId
from keiki.core import Operation, Snapshot

routes = RouteTable()


class SnapshotInfo(TypedDict):
    snapshotID: str
    names: list[str]


def _info(snapshot: Snapshot) -> SnapshotInfo:
    return {"snapshotID": snapshot.reference, "names": [snapshot.name] if snapshot.name else []}


@routes.add(
    "POST",
    "/sandboxes/{sandboxID}/snapshots",
    verb=Operation.SNAPSHOT,
    status=201,
    errors=(404, 409, 503),
)
async def create_snapshot(
    call: Call, sandbox_id: SandboxId, body: requests.SnapshotRequest
) -> SnapshotInfo:
    """Store the sandbox as a template. The sandbox keeps running."""
    name = body.name or None
    return _info(
        await call.core.snapshot(
            call.caller, sandbox_id, name=name, memory=body.memory, ttl=body.ttl
        )
    )


@routes.add("GET", "/snapshots", verb=Operation.READ)
async def list_snapshots(call: Call, query: requests.SnapshotQuery) -> Reply[list[SnapshotInfo]]:
    """One page of snapshots, newest first. X-Next-Token leads to the next."""
    page = call.core.list_snapshots(
        call.caller,
        source_id=query.sandbox_id,
        name=query.name,
        limit=query.limit,
        token=query.next_token,
    )
    return Reply(list(map(_info, page.items)), headers=views.page_headers(page.next_token))
