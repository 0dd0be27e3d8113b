"""The file calls. They have root's rights, and the caller's user owns what they make."""

from __future__ import annotations

import errno
import os

from keiki.guest import loop
from keiki.guest.entries import children, describe, make_folders, walk
from keiki.guest.protocol import CHUNK, Refusal
from keiki.guest.session import Pages
from keiki.guest.tar import Unpacker
from keiki.guest.upload import StagedFile, require_regular

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from keiki.guest.identity import Sandbox
    from keiki.guest.session import Call
    from keiki.guest.watch import Watchers


class Download:
    def __init__(self, path: str, offset: int, limit: int | None) -> None:
        require_regular(path, os.stat(path).st_mode)
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        self._offset = offset
        self._stop = 2**63 - 1 if limit is None else offset + limit

    async def next(self, call: Call) -> bool:
        """Sends a chunk, and returns whether it is the last."""
        wanted = min(CHUNK, self._stop - self._offset)
        pieces = []
        # A short read is not the end: /proc gives a page at a time.
        while wanted and (piece := os.pread(self._fd, wanted, self._offset)):
            pieces.append(piece)
            wanted -= len(piece)
            self._offset += len(piece)
        call.reply_body = pieces
        done = wanted > 0 or self._offset == self._stop
        if done:
            call.release()
        return done

    def close(self) -> None:
        os.close(self._fd)


class Upload:
    def __init__(self, sink: StagedFile | Unpacker, finish: Callable[[], object]) -> None:
        self._sink = sink
        self._finish = finish

    async def open(self, call: Call, last: bool) -> object:
        call.keep(self)
        return await self.next(call, last)

    async def next(self, call: Call, last: bool) -> object:
        self._sink.write(call.body)
        if not last:
            return None
        result = self._finish()
        call.release()
        return result

    def close(self) -> None:
        self._sink.discard()


class Files:
    def __init__(self, sandbox: Sandbox, watchers: Watchers) -> None:
        self._locate = sandbox.locate
        self._watchers = watchers

    async def read(
        self, call: Call, path: str, user: str | None, offset: int, limit: int | None
    ) -> object:
        path, _ = self._locate(path, user)
        if offset < 0 or (limit or 0) < 0:
            raise Refusal("invalid", "An offset or a limit cannot be negative")
        call.keep(download := Download(path, offset, limit))
        entry = describe(path) | {"size": os.stat(path).st_size}
        return {"entry": entry, "done": await download.next(call)}

    async def write(
        self, call: Call, path: str, user: str | None, metadata: dict[str, str], last: bool
    ) -> object:
        path, owner = self._locate(path, user)
        staged = StagedFile(path, owner, metadata)

        def finish() -> object:
            replaced = os.path.basename(staged.path) if staged.replaces else None
            self._watchers.around_upload(staged.commit, replaced)
            return describe(path)

        return await Upload(staged, finish).open(call, last)

    async def unpack(self, call: Call, path: str, user: str | None, last: bool) -> object:
        unpacker = Unpacker(*self._locate(path, user))
        return await Upload(unpacker, unpacker.commit).open(call, last)

    async def stat(self, call: Call, path: str, user: str | None) -> object:
        path, _ = self._locate(path, user)
        try:
            return describe(path)
        except NotADirectoryError:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None

    async def list(self, call: Call, path: str, user: str | None, depth: int) -> object:
        path, _ = self._locate(path, user)
        return await Pages(walk(children(path), depth)).open(call)

    async def make_dir(self, call: Call, path: str, user: str | None) -> object:
        path, owner = self._locate(path, user)
        if os.path.isdir(path):
            raise Refusal("path_exists", f"Directory '{path}' already exists")
        if os.path.lexists(path):
            raise Refusal("path", f"Path '{path}' already exists but is not a directory")
        make_folders(path, owner)
        return describe(path)

    async def move(self, call: Call, source: str, destination: str, user: str | None) -> object:
        source, owner = self._locate(source, user)
        destination, _ = self._locate(destination, user)
        os.lstat(source)
        make_folders(os.path.dirname(destination), owner)
        os.rename(source, destination)
        return describe(destination)

    async def remove(self, call: Call, path: str, user: str | None) -> None:
        resolved, _ = self._locate(path, user)
        if not path or resolved == "/":
            raise Refusal("invalid", "The path to remove cannot be empty or '/'")
        try:
            await _remove_tree(resolved)
        except NotADirectoryError:
            pass
        except OSError as error:
            reason = f"{error.strerror} at '{error.filename}' while removing"
            raise OSError(error.errno, reason, resolved) from None


async def _remove_tree(path: str) -> None:
    """Goes by descriptors, so that it follows no symlink, even one that appears meanwhile."""
    levels: list[tuple[int | None, list[str]]] = [(None, [path])]
    pacer = loop.Pacer()
    try:
        while levels[0][1]:
            folder, names = levels[-1]
            try:
                if names:
                    os.unlink(names[-1], dir_fd=folder)
                else:
                    assert folder is not None
                    os.close(folder)
                    levels.pop()
                    folder, names = levels[-1]
                    os.rmdir(names[-1], dir_fd=folder)
            except FileNotFoundError:
                pass
            except IsADirectoryError:
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                fd = os.open(names[-1], flags, dir_fd=folder)
                levels.append((fd, []))
                levels[-1][1].extend(os.listdir(fd))
                continue
            names.pop()
            await pacer
    finally:
        for folder, _ in levels:
            if folder is not None:
                os.close(folder)
