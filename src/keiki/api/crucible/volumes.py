"""Volumes, by name."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Self

from pydantic import BaseModel

from keiki.api.common import Call, RouteTable
from keiki.api.crucible.dialect import SANDBOX_PREFIX
from keiki.api.crucible.fields import positive
from keiki.api.crucible.unsupported import out_of_scope
from keiki.core import Operation, Sandbox
from keiki.core.volumes import AUTOMATIC_BYTES, Volume

routes = RouteTable()

_ONE = "/volumes/{name}"


class CreateVolumeRequest(BaseModel):
    name: str
    size_bytes: int | None = None
    encrypt: bool | None = None


class GrowRequest(BaseModel):
    size_bytes: int


class CloneRequest(BaseModel):
    to: str


class VolumeResponse(BaseModel):
    name: str
    size_bytes: int
    created_at: datetime
    attached_to: str | None = None

    @classmethod
    def of(cls, volume: Volume, holders: Mapping[str, Sequence[Sandbox]] | None = None) -> Self:
        holder = next(iter((holders or {}).get(volume.id, ())), None)
        return cls(
            name=volume.name,
            size_bytes=volume.size,
            created_at=datetime.fromtimestamp(volume.created_at, UTC),
            attached_to=SANDBOX_PREFIX + holder.id if holder else None,
        )


class VolumeList(BaseModel):
    volumes: list[VolumeResponse]


@routes.add("POST", "/volumes", verb=Operation.CREATE, status=201, errors=(409, 501, 503))
async def create_volume(call: Call, body: CreateVolumeRequest) -> VolumeResponse:
    """Make an empty volume."""
    if body.encrypt:
        raise out_of_scope("volume encryption")
    size = positive(body.size_bytes) or AUTOMATIC_BYTES
    return VolumeResponse.of(await call.core.volumes.create(call.caller, body.name, size))


@routes.add("GET", "/volumes", verb=Operation.READ)
async def list_volumes(call: Call) -> VolumeList:
    """List the team's volumes by name."""
    volumes, holders = call.core.volumes.all(call.caller), call.core.volumes.holders()
    return VolumeList(volumes=[VolumeResponse.of(volume, holders) for volume in volumes])


@routes.add("GET", _ONE, verb=Operation.READ, errors=(404,))
async def get_volume(call: Call, name: str) -> VolumeResponse:
    """Show a volume."""
    volumes = call.core.volumes
    return VolumeResponse.of(volumes.by_name(call.caller, name), volumes.holders())


@routes.add("DELETE", _ONE, verb=Operation.DELETE, status=204, errors=(404, 409))
async def delete_volume(call: Call, name: str) -> None:
    """Delete a volume that no sandbox has, with its files."""
    volumes = call.core.volumes
    await volumes.delete(call.caller, volumes.by_name(call.caller, name))


@routes.add("POST", f"{_ONE}/grow", verb=Operation.CREATE, errors=(404, 409, 503))
async def grow_volume(call: Call, name: str, body: GrowRequest) -> VolumeResponse:
    """Enlarge a volume that no sandbox has."""
    volumes = call.core.volumes
    volume = volumes.by_name(call.caller, name)
    return VolumeResponse.of(await volumes.grow(call.caller, volume, body.size_bytes))


@routes.add("POST", f"{_ONE}/clone", verb=Operation.CREATE, status=201, errors=(404, 409, 503))
async def clone_volume(call: Call, name: str, body: CloneRequest) -> VolumeResponse:
    """Copy a volume as it is now, even while a sandbox has it. The two share their blocks."""
    volumes = call.core.volumes
    source = volumes.by_name(call.caller, name)
    return VolumeResponse.of(await volumes.clone(call.caller, source, body.to))
