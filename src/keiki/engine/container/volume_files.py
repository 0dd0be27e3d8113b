"""A volume's files, for clients that have no sandbox.

Guests make the tree and may change it at any moment, and this runs as root. So the kernel resolves
every path inside the volume, the last name is acted on relative to its open parent, and nothing is
opened for its content before it is known to be a regular file or a folder.
"""

import asyncio
import errno
import os
import posixpath
import stat
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import TypeVar

from keiki.engine.container import linux
from keiki.engine.container.pool import Pool, new_name, run
from keiki.engine.container.threads import in_thread, to_completion
from keiki.engine.volumes import Attributes, Entry, VolumeFullError
from keiki.errors import (
    ConflictError,
    EngineError,
    HostError,
    InvalidError,
    KeikiError,
    NotFoundError,
)

T = TypeVar("T")

DEFAULT_OWNER = 1000
FOLDER_MODE, FILE_MODE = 0o777, 0o666
MAX_ENTRIES = 100_000

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_PIECE_BYTES = 1 << 20
_ERRORS: dict[int | None, type[KeikiError]] = {
    errno.ENOENT: NotFoundError,
    errno.ENOTDIR: InvalidError,
    errno.EISDIR: InvalidError,
    errno.ELOOP: InvalidError,
    errno.ENAMETOOLONG: InvalidError,
    errno.EEXIST: ConflictError,
    errno.EAGAIN: ConflictError,
    errno.ENOSPC: VolumeFullError,
}
# However many requests come, and however slow the disk is, starts and captures get a thread.
_threads = asyncio.Semaphore(16)


class VolumeFiles:
    def __init__(self, mounted: Callable[[], AbstractContextManager[Path]], pool: Pool) -> None:
        self._mounted = mounted
        self._pool = pool

    async def stat(self, path: str) -> Entry:
        def work(root: int, path: str) -> Entry:
            try:
                with resolved(root, path, os.O_PATH | os.O_NOFOLLOW) as fd:
                    return _entry(path, fd, "", os.fstat(fd))
            except NotADirectoryError:  # Clients ask whether a path exists this way.
                raise FileNotFoundError(errno.ENOENT, "") from None

        return await self._once(path, work)

    async def entries(self, path: str, depth: int) -> list[Entry]:
        def work(root: int, path: str) -> list[Entry]:
            found: list[Entry] = []
            with resolved(root, path, _FOLDER) as folder:
                _list(folder, path, depth, found)
            return found

        return await self._once(path, work)

    async def make_folder(self, path: str, attributes: Attributes, *, force: bool) -> Entry:
        def work(root: int, path: str) -> Entry:
            if force:
                _make_folders(root, path, attributes)
            else:
                _make_folder(root, path, attributes)
            with resolved(root, path, _FOLDER) as folder:
                os.fsync(folder)
                return Entry(path, os.fstat(folder))

        return await self._once(path, work)

    async def change(self, path: str, attributes: Attributes) -> Entry:
        def work(root: int, path: str) -> Entry:
            with resolved(root, path, os.O_PATH) as fd:
                _apply(fd, attributes)
                return Entry(path, os.fstat(fd))

        return await self._once(path, work)

    async def remove(self, path: str) -> None:
        def work(root: int, path: str) -> None:
            with _parent(root, path) as (parent, name):
                try:
                    os.unlink(name, dir_fd=parent)
                except IsADirectoryError:
                    _remove_tree(parent, name)
                os.fsync(parent)

        await self._once(path, work)

    @asynccontextmanager
    async def reading(self, path: str) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
        def open_file() -> int:
            with resolved(self._root(stack), _clean(path), os.O_PATH) as found:
                if not stat.S_ISREG(os.fstat(found).st_mode):
                    raise InvalidError(f"{path!r:.300} is not a regular file")
                # O_NONBLOCK: a guest's lease on it would otherwise hold this thread.
                flags = os.O_RDONLY | os.O_NONBLOCK
                return stack.enter_context(linux.opened(f"/proc/self/fd/{found}", flags))

        async def content(fd: int, left: int) -> AsyncIterator[bytes]:
            while left:
                if not (piece := await _do(path, partial(os.read, fd, min(left, _PIECE_BYTES)))):
                    raise ConflictError(f"{path!r:.300} shrank while it was read")
                left -= len(piece)
                yield piece

        async with _closed_in_thread() as stack:
            fd = await _do(path, open_file)
            size = os.fstat(fd).st_size
            yield size, content(fd, size)

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], attributes: Attributes, *, force: bool
    ) -> Entry:
        path, pending = _clean(path), bytearray()

        def begin() -> tuple[int, int, str, int]:
            root = self._root(stack)
            if force:
                owner = Attributes(attributes.uid, attributes.gid)
                _make_folders(root, posixpath.dirname(path), owner)
            parent, name = stack.enter_context(_parent(root, path))
            if not force and os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
                raise FileExistsError(errno.EEXIST, "")
            nameless = linux.opened(".", os.O_WRONLY | os.O_TMPFILE, parent)
            return root, parent, name, stack.enter_context(nameless)

        def flush() -> None:
            self._pool.require_room(len(pending))
            while pending:
                del pending[: os.write(fd, pending)]

        def finish() -> Entry:
            flush()
            _apply(fd, _with_defaults(attributes, FILE_MODE))
            os.fdatasync(fd)
            if force:
                _replace(root, fd, parent, name)
            else:
                linux.link_descriptor(fd, parent, name)
            os.fsync(parent)
            return Entry(path, os.fstat(fd))

        async with _closed_in_thread() as stack:
            root, parent, name, fd = await _do(path, begin)
            async for chunk in chunks:
                pending += chunk
                if len(pending) >= _PIECE_BYTES:
                    await _do(path, flush)
            return await _do(path, finish)

    def _root(self, stack: ExitStack) -> int:
        return stack.enter_context(linux.opened(stack.enter_context(self._mounted()), _FOLDER))

    async def _once(self, path: str, work: Callable[[int, str], T]) -> T:
        def in_volume() -> T:
            with ExitStack() as stack:
                return work(self._root(stack), _clean(path))

        return await _do(path, in_volume)


@contextmanager
def resolved(root: int, path: str, flags: int) -> Iterator[int]:
    fd = linux.open_in_root(root, path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


async def _do(path: str, work: Callable[[], T]) -> T:
    try:
        async with _threads:
            return await to_completion(in_thread(work))
    except OSError as error:
        cause = (
            "The volume is full" if error.errno == errno.ENOSPC else os.strerror(error.errno or 0)
        )
        raise _ERRORS.get(error.errno, EngineError)(f"{path!r:.300}: {cause}") from None


@asynccontextmanager
async def _closed_in_thread() -> AsyncIterator[ExitStack]:
    """The last close of a large file that has no name takes a while."""
    stack = ExitStack()
    try:
        yield stack
    finally:
        await to_completion(in_thread(stack.close))


def _clean(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


@contextmanager
def _parent(root: int, path: str) -> Iterator[tuple[int, str]]:
    folder, name = posixpath.split(path)
    if not name:
        raise InvalidError("The path is the volume's root")
    with resolved(root, folder, _FOLDER) as parent:
        yield parent, name


def _entry(path: str, folder: int, name: str, status: os.stat_result) -> Entry:
    is_link = stat.S_ISLNK(status.st_mode)
    return Entry(path, status, os.readlink(name, dir_fd=folder) if is_link else None)


def _list(folder: int, path: str, depth: int, found: list[Entry]) -> None:
    with os.scandir(folder) as scan:
        names = [each.name for each, _ in zip(scan, range(MAX_ENTRIES + 1), strict=False)]
    for name in sorted(names):
        if len(found) == MAX_ENTRIES:
            raise InvalidError(
                f"The listing has more than {MAX_ENTRIES:,} entries", hint="List less at a time."
            )
        with suppress(FileNotFoundError, NotADirectoryError):  # changed meanwhile
            status = os.lstat(name, dir_fd=folder)
            found.append(entry := _entry(posixpath.join(path, name), folder, name, status))
            if depth > 1 and stat.S_ISDIR(status.st_mode):
                with linux.opened(name, _FOLDER | os.O_NOFOLLOW, folder) as inner:
                    _list(inner, entry.path, depth - 1, found)


def _with_defaults(attributes: Attributes, mode: int) -> Attributes:
    return Attributes(
        DEFAULT_OWNER if attributes.uid is None else attributes.uid,
        DEFAULT_OWNER if attributes.gid is None else attributes.gid,
        mode if attributes.mode is None else attributes.mode,
    )


def _apply(fd: int, attributes: Attributes) -> None:
    inode = f"/proc/self/fd/{fd}"  # fchmod refuses a descriptor that is only a path
    uid, gid = (-1 if each is None else each for each in (attributes.uid, attributes.gid))
    if (uid, gid) != (-1, -1):
        os.chown(inode, uid, gid)
    if attributes.mode is not None:
        os.chmod(inode, attributes.mode)


def _make_folder(root: int, path: str, attributes: Attributes) -> None:
    with _parent(root, path) as (parent, name):
        os.mkdir(name, 0o700, dir_fd=parent)
        with linux.opened(name, _FOLDER | os.O_NOFOLLOW, parent) as made:
            _apply(made, _with_defaults(attributes, FOLDER_MODE))


def _make_folders(root: int, path: str, attributes: Attributes) -> None:
    """The mode is for the last one only."""
    names = [name for name in path.split("/") if name]
    for count in range(1, len(names) + 1):
        given = attributes if count == len(names) else Attributes(attributes.uid, attributes.gid)
        with suppress(FileExistsError):
            _make_folder(root, "/" + "/".join(names[:count]), given)


def _replace(root: int, fd: int, parent: int, name: str) -> None:
    """A link cannot replace a file, so it first gets a name where no guest sees it."""
    with linux.opened("..", _FOLDER, root) as top:
        linux.link_descriptor(fd, top, draft := new_name())
        try:
            os.rename(draft, name, src_dir_fd=top, dst_dir_fd=parent)
        except OSError:
            os.unlink(draft, dir_fd=top)
            raise


def _remove_tree(parent: int, name: str) -> None:
    """`rm` copes with any depth, and follows no link even in a tree that changes."""
    try:
        run("rm", "-rf", "--one-file-system", "--", f"/proc/{os.getpid()}/fd/{parent}/{name}")
    except (HostError, UnicodeDecodeError):
        raise ConflictError(f"A sandbox kept changing {name!r} while it was removed") from None
