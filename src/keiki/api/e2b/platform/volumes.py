"""Volumes. Their files are served by `volume_content`."""

from pydantic import Field
from typing_extensions import TypedDict

from keiki.api.common import Call, RouteTable
from keiki.api.e2b.platform.requests import Input
from keiki.core import Operation
from keiki.core.volumes import Volume

routes = RouteTable()

DEFAULT_BYTES = 10 << 30


class NewVolume(Input):
    name: str = Field(examples=["data"])
    size_bytes: int = Field(DEFAULT_BYTES, description="Only Keiki has this.")


class ListedVolume(TypedDict):
    volumeID: str
    name: str


class VolumeAndToken(ListedVolume):
    token: str


@routes.add("POST", "/volumes", verb=Operation.CREATE, status=201, errors=(409, 503))
async def create_volume(call: Call, body: NewVolume) -> VolumeAndToken:
    """Make an empty volume."""
    return _with_token(
        call, await call.core.volumes.create(call.caller, body.name, body.size_bytes)
    )


@routes.add("GET", "/volumes", verb=Operation.READ)
async def list_volumes(call: Call) -> list[ListedVolume]:
    """The team's volumes, by name."""
    return [{"volumeID": each.id, "name": each.name} for each in call.core.volumes.all(call.caller)]


@routes.add("GET", "/volumes/{volumeID}", verb=Operation.READ, errors=(404,))
async def get_volume(call: Call, volume_id: str) -> VolumeAndToken:
    """A volume, with the caller's token for its content."""
    return _with_token(call, call.core.volumes.by_id(call.caller, volume_id))


@routes.add("DELETE", "/volumes/{volumeID}", verb=Operation.DELETE, status=204, errors=(404, 409))
async def delete_volume(call: Call, volume_id: str) -> None:
    """Delete a volume that no sandbox has, with its files."""
    volumes = call.core.volumes
    await volumes.delete(call.caller, volumes.by_id(call.caller, volume_id))


def _with_token(call: Call, volume: Volume) -> VolumeAndToken:
    token = call.core.volumes.token(call.caller, volume)
    return {"volumeID": volume.id, "name": volume.name, "token": token}
