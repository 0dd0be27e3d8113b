"""Uploads: a raw body or multipart parts, streamed into the guest."""

from collections.abc import AsyncIterable, AsyncIterator
from email.message import Message
from email.utils import collapse_rfc2231_value
from typing import Literal

from aiohttp import BodyPartReader, web
from pydantic import BaseModel, Field

from keiki.api.common import Access, RouteTable, body_chunks, content_encoding
from keiki.api.e2b.envd import errors
from keiki.api.e2b.envd.access import FileQuery, Visit, by_token, by_token_or_signature
from keiki.core.agent import Entry
from keiki.errors import InvalidError

routes = RouteTable(errors.HTTP)

_RAW = "application/octet-stream"
_METADATA_HEADER = "x-metadata-"
_AS_IS = ("binary", "8bit", "7bit")
_PART_CHUNK_BYTES = 256 << 10
_ERRORS = (404, 502, 503, 507)


class Written(BaseModel):
    name: str
    path: str
    type: Literal["file"] = "file"
    metadata: dict[str, str] | None = None


class ComposeRequest(BaseModel):
    source_paths: list[str] = Field(min_length=1, max_length=10000)
    destination: str = Field(min_length=1)
    username: str | None = None


def _written(entry: Entry) -> Written:
    return Written(name=entry.name, path=entry.path, metadata=entry.metadata or None)


@routes.add(
    "POST", "/files", verb=Access.PUBLIC, admit=by_token_or_signature, errors=_ERRORS, consumes=_RAW
)
async def upload_files(visit: Visit, query: FileQuery) -> list[Written]:
    """Write the body to `path`, or each multipart part named `file` to its filename.

    X-Metadata-<key> headers become the files' metadata. A file is written whole or not at all.
    """
    request = visit.request
    metadata = _metadata(request)

    async def write(path: str, data: AsyncIterable[bytes]) -> Written:
        entry = await visit.agent.write_file(path, data, user=visit.user, metadata=metadata)
        return _written(entry)

    if request.content_type == _RAW:
        if not query.path:
            raise InvalidError("an upload of raw bytes needs the path parameter")
        return [await write(query.path, body_chunks(request))]
    if request.content_type != "multipart/form-data":
        raise InvalidError(f"the Content-Type of an upload must be multipart/form-data or {_RAW}")
    if content_encoding(request) != "identity":
        raise InvalidError(f"an upload with a Content-Encoding must be sent as {_RAW}")
    written: dict[str, Written] = {}
    async for filename, part in _file_parts(request):
        path = query.path or filename
        if not path:
            raise InvalidError("a part has no filename, and the path parameter is missing")
        if path in written:
            raise InvalidError(f"the upload has {path!r} twice; only the first was written")
        written[path] = await write(path, _chunks(part))
    if not written:
        raise InvalidError("the upload has no part named file")
    return list(written.values())


def _metadata(request: web.Request) -> dict[str, str]:
    metadata = {}
    for header, value in request.headers.items():
        if header.lower().startswith(_METADATA_HEADER):
            name = header.lower().removeprefix(_METADATA_HEADER)
            if not (name and value.isascii()):
                raise InvalidError(f"the header {header} needs a key and a value in ASCII")
            metadata[name] = value
    return metadata


def _malformed(error: Exception) -> InvalidError:
    return InvalidError(f"the multipart body is malformed: {str(error)!a:.200}")


async def _file_parts(request: web.Request) -> AsyncIterator[tuple[str, BodyPartReader]]:
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader):
                raise ValueError("parts may not be nested")
            if part.headers.get("Content-Transfer-Encoding", "binary").lower() not in _AS_IS:
                raise ValueError("a part's Content-Transfer-Encoding must be binary")
            # aiohttp's own `filename` drops a leading slash, and here it is a whole path.
            headers = Message()
            # A stray byte would otherwise be replaced, and the file written under another name.
            disposition = part.headers.get("Content-Disposition", "")
            headers["Content-Disposition"] = disposition.encode(errors="surrogateescape").decode()
            fields = dict(headers.get_params([], "Content-Disposition"))
            if fields.get("name") == "file":
                name = fields.get("filename", "")
                yield name if isinstance(name, str) else collapse_rfc2231_value(name), part
    except (ValueError, AssertionError, RuntimeError) as error:
        raise _malformed(error) from None


async def _chunks(part: BodyPartReader) -> AsyncIterator[bytes]:
    try:
        while not part.at_eof():
            if chunk := await part.read_chunk(_PART_CHUNK_BYTES):
                yield chunk
    except (ValueError, AssertionError) as error:
        raise _malformed(error) from None


@routes.add("POST", "/files/compose", verb=Access.PUBLIC, admit=by_token, errors=_ERRORS)
async def compose_files(visit: Visit, body: ComposeRequest) -> Written:
    """Join files into one, and then remove them."""
    agent, user = visit.agent, body.username or None
    sources = [await agent.stat(path, user=user) for path in body.source_paths]
    for source in sources:
        if source.kind != "file":
            raise InvalidError(f"{source.path!r} is not a regular file")

    async def joined() -> AsyncIterator[bytes]:
        for source in sources:
            async with await agent.read_file(source.path) as download:
                async for chunk in download:
                    yield chunk

    entry = await agent.write_file(body.destination, joined(), user=user)
    for source in sources:
        if source.path != entry.path:
            await agent.remove(source.path)
    return _written(entry)
