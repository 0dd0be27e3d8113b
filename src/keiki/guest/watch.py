"""Folder watchers. They share one inotify instance, because the host rations instances."""

from __future__ import annotations

import errno
import os

from keiki.guest import loop
from keiki.guest.entries import STAGING_PREFIX, describe
from keiki.guest.protocol import Refusal
from keiki.guest.session import Pages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from keiki.guest.identity import Sandbox
    from keiki.guest.inotify import Inotify
    from keiki.guest.session import Call

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO = 0x2, 0x4, 0x40, 0x80
_CREATE, _DELETE, _DELETE_SELF, _MOVE_SELF = 0x100, 0x200, 0x400, 0x800
_OVERFLOW, _IGNORED = 0x4000, 0x8000
_ONLY_FOLDER, _NO_FOLLOW, _SKIP_UNLINKED, _IS_FOLDER = 0x1000000, 0x2000000, 0x4000000, 0x40000000
_KINDS = {
    _MODIFY: "write",
    _ATTRIB: "chmod",
    _MOVED_FROM: "rename",
    _MOVED_TO: "create",
    _CREATE: "create",
    _DELETE: "remove",
    _DELETE_SELF: "remove",
    _MOVE_SELF: "rename",
}
_MASK = sum(_KINDS) | _ONLY_FOLDER | _SKIP_UNLINKED
_MAX_EVENTS = 65536
_MAX_WATCHERS = 1024
_BATCH = 64


def _out_of_watches() -> Refusal:
    return Refusal("limit", "The sandbox has reached its limit of inotify watches")


class Watcher:
    def __init__(self, hub: Watchers, root: str, recursive: bool, entries: bool) -> None:
        self._hub = hub
        self.root = root
        self._recursive = recursive
        self._entries = entries
        self.folders: dict[int, str] = {}
        """Each watch descriptor's folder, relative to the root."""
        self.events: list[tuple[str, str]] = []
        self._failure: Refusal | None = None
        self._changed = loop.Event()
        self._scans: set[loop.Task] = set()

    async def cover(self, top: str, announce: bool) -> None:
        """Watch a tree. With `announce`, report what got into it before the watch did."""
        pacer = loop.Pacer()
        folders = [top]
        while folders:
            folder = folders.pop()
            try:
                self._hub.add(self, folder)
                listing = list(os.scandir(self._path(folder))) if self._recursive else []
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise _out_of_watches() from None
                if not folder:
                    raise
                continue
            for child in listing:
                name = os.path.join(folder, child.name)
                is_folder = child.is_dir(follow_symlinks=False)
                if is_folder:
                    folders.append(name)
                if announce:
                    self._record(name, "create")
                    if child.is_file(follow_symlinks=False):
                        self._record(name, "write")
            await pacer

    async def _cover_new(self, folder: str, announce: bool) -> None:
        try:
            await self.cover(folder, announce)
        except Refusal as failure:
            self.fail(failure)

    def notice(self, folder: str, mask: int, name: str) -> None:
        kind = _KINDS.get(mask & ~_IS_FOLDER)
        # A subfolder's own events are reported by its parent.
        if kind is None or name.startswith(STAGING_PREFIX) or (folder and not name):
            return
        name = os.path.join(folder, name) or "."
        self._record(name, kind)
        if not (self._recursive and mask & _IS_FOLDER):
            return
        if mask & _MOVED_FROM:
            for descriptor, path in list(self.folders.items()):
                if (path + "/").startswith(name + "/"):
                    self._hub.remove(self, descriptor)
        elif kind == "create":
            scan = loop.Task(self._cover_new(name, announce=bool(mask & _CREATE)))
            scan.step()
            self._scans = {task for task in (*self._scans, scan) if not task.done}

    def _record(self, name: str, kind: str) -> None:
        if len(self.events) < _MAX_EVENTS:
            self.events.append((name, kind))
            self._changed.notify()
        else:
            self.fail(Refusal("overrun", f"Over {_MAX_EVENTS} file events went unread"))

    def fail(self, failure: Refusal) -> None:
        self._failure = failure
        self._changed.notify()

    def take(self, count: int) -> Iterator[object]:
        """Removes events. A loss is reported once, and the watcher then starts afresh."""
        if self._failure:
            failure, self._failure, self.events = self._failure, None, []
            raise failure
        events = self.events[:count]
        del self.events[:count]
        return (self._describe(*event) for event in events)

    def _describe(self, name: str, kind: str) -> object:
        entry = None
        if self._entries and kind not in ("remove", "rename"):
            try:  # noqa: SIM105
                entry = describe(self._path(name))
            except OSError:
                pass
        return {"name": name, "kind": kind, "entry": entry}

    def _path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))

    async def next(self, call: Call) -> object:
        while not self.events and not self._failure:
            await self._changed
        return list(self.take(_BATCH))

    def close(self) -> None:
        for scan in self._scans:
            scan.cancel()
        self._hub.drop(self)


class Watchers:
    def __init__(self, sandbox: Sandbox) -> None:
        self._locate = sandbox.locate
        self._inotify: Inotify | None = None
        self._all: set[Watcher] = set()
        self._by_descriptor: dict[int, set[Watcher]] = {}
        self._polled: dict[str, Watcher] = {}

    async def watch(
        self, call: Call, path: str, user: str | None, recursive: bool, entries: bool
    ) -> None:
        call.keep(await self._open(path, user, recursive, entries))

    async def create(
        self, call: Call, path: str, user: str | None, recursive: bool, entries: bool
    ) -> str:
        watcher_id = "w" + os.urandom(12).hex()
        self._polled[watcher_id] = await self._open(path, user, recursive, entries)
        return watcher_id

    async def poll(self, call: Call, watcher_id: str) -> object:
        watcher = self._find(watcher_id)
        self._drain()
        return await Pages(watcher.take(_MAX_EVENTS)).open(call)

    async def delete(self, call: Call, watcher_id: str) -> None:
        self._find(watcher_id).close()
        del self._polled[watcher_id]

    def _find(self, watcher_id: str) -> Watcher:
        if watcher_id not in self._polled:
            raise Refusal("watcher_not_found", f"Watcher with id {watcher_id} not found")
        return self._polled[watcher_id]

    async def _open(self, path: str, user: str | None, recursive: bool, entries: bool) -> Watcher:
        path, _ = self._locate(path, user)
        if len(self._all) >= _MAX_WATCHERS:
            raise Refusal("limit", f"A sandbox has at most {_MAX_WATCHERS} watchers")
        if self._inotify is None:
            from keiki.guest.inotify import Inotify

            self._inotify = Inotify()
            loop.on_readable(self._inotify.fd, self._dispatch)
        self._drain()  # What happened earlier is not the new watcher's.
        self._all.add(watcher := Watcher(self, path, recursive, entries))
        try:
            await watcher.cover("", announce=False)
        except BaseException:
            watcher.close()
            raise
        return watcher

    def around_upload(self, commit: Callable[[], None], replaced: str | None) -> None:
        """An upload arrives by rename, but one over an existing file's name is no creation."""
        self._drain()
        commit()
        self._drain(replaced)

    def add(self, watcher: Watcher, folder: str) -> None:
        assert self._inotify is not None
        path = os.path.join(watcher.root, folder) if folder else watcher.root
        descriptor = self._inotify.add(path, _MASK | (_NO_FOLLOW if folder else 0))
        watcher.folders[descriptor] = folder
        self._by_descriptor.setdefault(descriptor, set()).add(watcher)

    def remove(self, watcher: Watcher, descriptor: int) -> None:
        assert self._inotify is not None
        del watcher.folders[descriptor]
        self._by_descriptor[descriptor].remove(watcher)
        if not self._by_descriptor[descriptor]:
            del self._by_descriptor[descriptor]
            self._inotify.remove(descriptor)

    def drop(self, watcher: Watcher) -> None:
        for descriptor in list(watcher.folders):
            self.remove(watcher, descriptor)
        self._all.remove(watcher)
        if not self._all and self._inotify is not None:
            loop.on_readable(self._inotify.fd, None)
            os.close(self._inotify.fd)
            self._inotify = None

    def _drain(self, replaced: str | None = None) -> None:
        # Bounded, because the guest can make events faster than they are read.
        for _ in range(16):
            if not self._dispatch(replaced):
                break

    def _dispatch(self, replaced: str | None = None) -> bool:
        events = self._inotify.read() if self._inotify else []
        for descriptor, mask, name in events:
            if mask & _OVERFLOW:
                for watcher in self._all:
                    watcher.fail(Refusal("overrun", "Files changed faster than could be reported"))
            if mask == _MOVED_TO and name == replaced:
                continue
            for watcher in list(self._by_descriptor.get(descriptor, ())):
                if mask & _IGNORED:
                    self.remove(watcher, descriptor)
                else:
                    watcher.notice(watcher.folders[descriptor], mask, name)
        return bool(events)
