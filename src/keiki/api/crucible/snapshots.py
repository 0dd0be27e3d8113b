"""Snapshots, and forks from them."""

from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from keiki.api.common import Call, RouteTable
from keiki.api.crucible.dialect import SANDBOX_PREFIX, SNAPSHOT_PREFIX, SandboxId, SnapshotId
from keiki.api.crucible.sandboxes import PortMapping, SandboxList, published_ports
from keiki.core import Operation, Snapshot

routes = RouteTable()

HostPath = Annotated[str, Field(description="Always empty: the host's paths are not shown.")]


class SnapshotResponse(BaseModel):
    id: str
    source_id: str
    vcpus: int
    memory_mib: int
    dir: HostPath = ""
    state_path: HostPath = ""
    mem_path: HostPath = ""
    rootfs_path: HostPath = ""
    created_at: datetime
    expires_at: datetime | None = None

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        return cls(
            id=SNAPSHOT_PREFIX + snapshot.id,
            source_id=SANDBOX_PREFIX + snapshot.source_id,
            vcpus=snapshot.resources.cpus,
            memory_mib=snapshot.resources.memory_mib,
            created_at=datetime.fromtimestamp(snapshot.created_at, UTC),
            expires_at=datetime.fromtimestamp(at, UTC) if (at := snapshot.expires_at) else None,
        )


class SnapshotList(BaseModel):
    snapshots: list[SnapshotResponse]


class SnapshotQuery(BaseModel):
    ttl_s: int | None = Field(None, ge=1, lt=1 << 31, description="Seconds to keep it.")


class ForkQuery(BaseModel):
    count: PositiveInt = 1


class ForkRequest(BaseModel):
    count: NonNegativeInt | None = Field(None, description="Wins over the query's, unless 0.")
    publish: list[PortMapping] | None = Field(None, description="Needs a count of 1.")


@routes.add(
    "POST", "/sandboxes/{id}/snapshot", verb=Operation.SNAPSHOT, status=201, errors=(404, 409, 503)
)
async def create_snapshot(
    call: Call, sandbox_id: SandboxId, query: SnapshotQuery
) -> SnapshotResponse:
    """Store a sandbox's memory, processes and files. The sandbox goes on."""
    return SnapshotResponse.of(await call.core.snapshot(call.caller, sandbox_id, ttl=query.ttl_s))


@routes.add("GET", "/snapshots", verb=Operation.READ)
async def list_snapshots(call: Call) -> SnapshotList:
    """List the team's snapshots, oldest first."""
    snapshots = call.core.list_snapshots(call.caller).items
    return SnapshotList(snapshots=[SnapshotResponse.of(each) for each in reversed(snapshots)])


@routes.add("GET", "/snapshots/{id}", verb=Operation.READ, errors=(404,))
async def get_snapshot(call: Call, snapshot_id: SnapshotId) -> SnapshotResponse:
    """Show a snapshot."""
    return SnapshotResponse.of(call.core.get_snapshot(call.caller, snapshot_id))


@routes.add("DELETE", "/snapshots/{id}", verb=Operation.DELETE, status=204, errors=(404,))
async def delete_snapshot(call: Call, snapshot_id: SnapshotId) -> None:
    """Delete a snapshot. Its forks go on."""
    await call.core.delete_snapshot(call.caller, snapshot_id)


@routes.add("POST", "/snapshots/{id}/fork", verb=Operation.FORK, status=201, errors=(404, 409, 503))
async def fork_snapshot(
    call: Call, snapshot_id: SnapshotId, query: ForkQuery, body: ForkRequest
) -> SandboxList:
    """Create up to 100 sandboxes from a snapshot: all of them, or none."""
    forks = await call.core.fork_snapshot(
        call.caller,
        snapshot_id,
        count=body.count or query.count,
        publish=published_ports(body.publish),
    )
    return SandboxList.of(forks)
