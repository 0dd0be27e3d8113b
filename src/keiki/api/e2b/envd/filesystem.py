"""The filesystem.Filesystem service."""

from collections.abc import AsyncGenerator

from aiohttp import web
from pydantic import TypeAdapter

from keiki.api.common import RouteTable
from keiki.api.e2b.envd import errors, messages, rpc
from keiki.api.e2b.envd.access import Visit
from keiki.api.e2b.envd.messages import Empty, EntryResponse
from keiki.api.e2b.wire import moment
from keiki.core.agent import Entry, FileEvent

calls = RouteTable(errors.RPC)
streams = RouteTable(errors.HTTP)

_SERVICE = "/filesystem.Filesystem"
_WATCH = TypeAdapter(messages.WatchRequest)
_TYPES: dict[str, messages.FileType] = {
    "file": "FILE_TYPE_FILE",
    "directory": "FILE_TYPE_DIRECTORY",
    "other": "FILE_TYPE_UNSPECIFIED",
}
# A guest may give a file any time, but protobuf's timestamps span only the years 1 to 9999.
_EARLIEST_NS, _LATEST_NS = -62135510400 * 10**9, 253402214400 * 10**9


def _text(name: str) -> str:
    """JSON has no spelling for a file name that is not UTF-8."""
    return name if name.isascii() else name.encode(errors="replace").decode()


def _info(entry: Entry) -> messages.EntryInfo:
    target = entry.symlink_target
    return messages.EntryInfo(
        name=_text(entry.name),
        # Clients drop entries of no type, so a broken link would vanish from its folder's listing.
        type="FILE_TYPE_SYMLINK" if target and entry.kind == "other" else _TYPES[entry.kind],
        path=_text(entry.path),
        size=entry.size,
        mode=entry.mode,
        permissions=entry.permissions,
        owner=_text(entry.owner),
        group=_text(entry.group),
        modified_time=moment(min(max(entry.modified_ns, _EARLIEST_NS), _LATEST_NS) / 1e9),
        symlink_target=target and _text(target),
        is_symlink=True if target else None,
        metadata={_text(name): _text(value) for name, value in entry.metadata.items()},
    )


def _event(event: FileEvent) -> messages.FilesystemEvent:
    return messages.FilesystemEvent(
        name=_text(event.name),
        type=f"EVENT_TYPE_{event.kind.upper()}",
        entry=_info(event.entry) if event.entry else None,
    )


@rpc.unary(calls, f"{_SERVICE}/Stat")
async def stat_path(visit: Visit, body: messages.PathRequest) -> EntryResponse:
    """A path's facts. A symlink has its target's type."""
    return EntryResponse(entry=_info(await visit.agent.stat(body.path, user=visit.user)))


@rpc.unary(calls, f"{_SERVICE}/ListDir")
async def list_dir(visit: Visit, body: messages.ListDirRequest) -> messages.ListDirResponse:
    """A folder's entries, down to `depth`."""
    entries = await visit.agent.list_dir(body.path, user=visit.user, depth=body.depth or 1)
    return messages.ListDirResponse(entries=list(map(_info, entries)))


@rpc.unary(calls, f"{_SERVICE}/MakeDir")
async def make_dir(visit: Visit, body: messages.PathRequest) -> EntryResponse:
    """Make a folder and its parents."""
    return EntryResponse(entry=_info(await visit.agent.make_dir(body.path, user=visit.user)))


@rpc.unary(calls, f"{_SERVICE}/Move")
async def move_path(visit: Visit, body: messages.MoveRequest) -> EntryResponse:
    """Rename a file or folder, making the destination's parents."""
    entry = await visit.agent.move(body.source, body.destination, user=visit.user)
    return EntryResponse(entry=_info(entry))


@rpc.unary(calls, f"{_SERVICE}/Remove")
async def remove_path(visit: Visit, body: messages.RemoveRequest) -> Empty:
    """Remove a file or a whole tree. A missing path is fine."""
    await visit.agent.remove(body.path, user=visit.user)
    return Empty()


@rpc.streaming(streams, f"{_SERVICE}/WatchDir")
async def watch_dir(visit: Visit) -> web.StreamResponse:
    """Stream a folder's changes, after a `start` event that says that it is watched."""

    async def replies() -> AsyncGenerator[bytes, None]:
        message = await rpc.only_message(visit.request, _WATCH)
        timeout = rpc.timeout_of(visit.request)
        watch = await visit.agent.watch(
            message.path,
            user=visit.user,
            recursive=message.recursive,
            entries=message.include_entry,
        )
        async with watch:
            yield b'{"start":{}}'
            async for event in rpc.with_keepalives(visit.request, watch, timeout):
                if event is None:
                    yield b'{"keepalive":{}}'
                else:
                    text = _event(event).model_dump_json(by_alias=True, exclude_none=True)
                    yield b'{"filesystem":%b}' % text.encode()

    return await rpc.respond(visit, replies())


@rpc.unary(calls, f"{_SERVICE}/CreateWatcher")
async def create_watcher(visit: Visit, body: messages.WatchRequest) -> messages.WatcherId:
    """Start keeping a folder's changes, to be polled."""
    watcher_id = await visit.agent.create_watcher(
        body.path, user=visit.user, recursive=body.recursive, entries=body.include_entry
    )
    return messages.WatcherId(watcher_id=watcher_id)


@rpc.unary(calls, f"{_SERVICE}/GetWatcherEvents")
async def get_watcher_events(visit: Visit, body: messages.WatcherId) -> messages.WatcherEvents:
    """The changes since the last call."""
    events = await visit.agent.poll_watcher(body.watcher_id)
    return messages.WatcherEvents(events=list(map(_event, events)))


@rpc.unary(calls, f"{_SERVICE}/RemoveWatcher")
async def remove_watcher(visit: Visit, body: messages.WatcherId) -> Empty:
    """Stop keeping changes."""
    await visit.agent.remove_watcher(body.watcher_id)
    return Empty()
