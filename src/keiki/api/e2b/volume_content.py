"""A volume's files, for the bearer of its token."""

import os
import posixpath
import stat
from datetime import datetime
from http import HTTPStatus
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from keiki.api.common import (
    CORE,
    Access,
    Dialect,
    Problem,
    RouteTable,
    bearer_token,
    body_chunks,
    json_response,
)
from keiki.api.common.routes import Admit
from keiki.api.e2b.wire import moment
from keiki.core import Operation
from keiki.engine.volumes import MAX_OWNER_ID, Attributes, Entry, Files, VolumeFullError

Owner = Annotated[int, Field(ge=0, le=MAX_OWNER_ID)]
EntryType = Literal["file", "directory", "symlink", "unknown"]

_FILE, _FOLDER, _PATH = (f"/volumecontent/{{volumeID}}/{end}" for end in ("file", "dir", "path"))
_BYTES = "application/octet-stream"
_ERRORS = (404, 409, 503, 507)
_TYPES: dict[int, EntryType] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


class VolumeError(BaseModel):
    code: str
    message: str


class PathQuery(BaseModel):
    path: str = Field(max_length=4096)


class ListQuery(PathQuery):
    depth: int = Field(1, ge=0, le=100)


class Ownership(BaseModel):
    uid: Owner | None = None
    gid: Owner | None = None
    mode: int | None = Field(None, ge=0, le=0o7777)

    def attributes(self) -> Attributes:
        return Attributes(self.uid, self.gid, self.mode)


class CreateQuery(PathQuery, Ownership):
    force: bool = False


class _Link(TypedDict, total=False):
    target: str


class VolumeEntryStat(_Link):
    name: str
    type: EntryType
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: datetime
    mtime: datetime
    ctime: datetime


def _render(problem: Problem) -> web.Response:
    status = 507 if isinstance(problem.cause, VolumeFullError) else problem.status
    error = VolumeError(code=HTTPStatus(status).name.lower(), message=problem.message)
    return json_response(error, status)


routes = RouteTable(
    Dialect(
        title="Volume content",
        version="0.1.0",
        find_key=bearer_token,
        security_schemes={"VolumeToken": {"type": "http", "scheme": "bearer"}},
        error_model=VolumeError,
        render_error=_render,
    )
)


def _may(operation: Operation) -> Admit:
    async def admit(request: web.Request) -> Files:
        volumes = request.app[CORE].volumes
        return volumes.enter(request.match_info["volumeID"], bearer_token(request), operation)

    return admit


def _with_request(admit: Admit) -> Admit:
    async def both(request: web.Request) -> tuple[object, web.Request]:
        return await admit(request), request

    return both


_READ, _WRITE, _DELETE = map(_may, (Operation.READ, Operation.CREATE, Operation.DELETE))
Transfer = tuple[Files, web.Request]


@routes.add("GET", _PATH, verb=Access.PUBLIC, admit=_READ, errors=_ERRORS)
async def stat_volume_path(files: Files, volume_id: str, query: PathQuery) -> VolumeEntryStat:
    """A file, a folder or a symbolic link itself."""
    return _view(await files.stat(query.path))


@routes.add("PATCH", _PATH, verb=Access.PUBLIC, admit=_WRITE, errors=_ERRORS)
async def change_volume_path(
    files: Files, volume_id: str, query: PathQuery, body: Ownership
) -> VolumeEntryStat:
    """Change an owner or a mode."""
    return _view(await files.change(query.path, body.attributes()))


@routes.add("DELETE", _PATH, verb=Access.PUBLIC, admit=_DELETE, status=204, errors=_ERRORS)
async def remove_volume_path(files: Files, volume_id: str, query: PathQuery) -> None:
    """Remove a file, or a folder with all that is in it."""
    await files.remove(query.path)


@routes.add("GET", _FOLDER, verb=Access.PUBLIC, admit=_READ, errors=_ERRORS)
async def list_volume_folder(
    files: Files, volume_id: str, query: ListQuery
) -> list[VolumeEntryStat]:
    """A folder's entries, down to `depth` levels."""
    return list(map(_view, await files.entries(query.path, query.depth)))


@routes.add("POST", _FOLDER, verb=Access.PUBLIC, admit=_WRITE, status=201, errors=_ERRORS)
async def make_volume_folder(files: Files, volume_id: str, query: CreateQuery) -> VolumeEntryStat:
    """Make a folder. With `force`, its parents are made too, and it may exist."""
    return _view(await files.make_folder(query.path, query.attributes(), force=query.force))


@routes.add(
    "GET", _FILE, verb=Access.PUBLIC, admit=_with_request(_READ), errors=_ERRORS, produces=_BYTES
)
async def read_volume_file(
    transfer: Transfer, volume_id: str, query: PathQuery
) -> web.StreamResponse:
    """A regular file's bytes."""
    files, request = transfer
    async with files.reading(query.path) as (size, pieces):
        response = web.StreamResponse(headers={"Content-Type": _BYTES})
        response.content_length = size
        await response.prepare(request)
        async for piece in pieces:
            await response.write(piece)
    return response


@routes.add(
    "PUT",
    _FILE,
    verb=Access.PUBLIC,
    admit=_with_request(_WRITE),
    status=201,
    errors=_ERRORS,
    consumes=_BYTES,
)
async def write_volume_file(
    transfer: Transfer, volume_id: str, query: CreateQuery
) -> VolumeEntryStat:
    """Write a whole file. With `force`, its parents are made, and a file there is replaced."""
    files, request = transfer
    chunks = body_chunks(request)
    return _view(await files.write(query.path, chunks, query.attributes(), force=query.force))


def _view(entry: Entry) -> VolumeEntryStat:
    status, path = entry.status, _text(entry.path)
    view: VolumeEntryStat = {
        "name": posixpath.basename(path) or "/",
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "unknown"),
        "path": path,
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "gid": status.st_gid,
        "atime": moment(status.st_atime),
        "mtime": moment(status.st_mtime),
        "ctime": moment(status.st_ctime),
    }
    if entry.target is not None:
        view["target"] = _text(entry.target)
    return view


def _text(name: str) -> str:
    """A guest's names need not be UTF-8."""
    return os.fsencode(name).decode(errors="replace")
