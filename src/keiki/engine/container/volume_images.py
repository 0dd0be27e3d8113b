"""Each volume is a sparse ext4 image in the pool.

That gives it a hard size on any kernel, with or without quotas, and makes a clone atomic.
Guests reach it through the kernel's ext4 only, and never see the image.
"""

import mmap
import os
import subprocess
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from keiki.engine.container import frames, linux, volume_ballast
from keiki.engine.container.pool import Pool, mount_image, run
from keiki.engine.container.threads import in_thread, to_completion
from keiki.engine.container.volume_files import DEFAULT_OWNER, FOLDER_MODE, VolumeFiles
from keiki.errors import ConflictError, EngineError, NotFoundError

ROOT_PREFIX = "volume-"
"""Guests get the image's folder of this name and the ID, so a mount table names its volumes."""
_BLOCK = 4096
_KEPT_MOUNTED = 32
# Without extents there is no `fallocate`, which would promise blocks that the pool may lack.
_LAYOUT = ("-b", str(_BLOCK), "-i", "8192", "-I", "256", "-m", "0", "-O", "^extent,^64bit")
# No room is kept for such a file's block map, so on a full volume a delayed write retries for ever.
_MOUNT_OPTIONS = "discard,nodelalloc,errors=remount-ro"
# From this size on the usual journal is larger, up to 1 GiB, and the ballast does not hold it back.
_LARGE, _LARGE_JOURNAL = 1 << 30, ("-J", "size=16")
_PIECE_BYTES = 8 << 20


@dataclass
class _Use:
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    mounted: bool = False


class VolumeImages:
    """The daemon mounts a volume while it needs it. A guest's mount does not depend on that."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._folder = pool.path / "volumes"
        self._folder.mkdir(0o700, exist_ok=True)
        for draft in self._folder.glob("*.new"):
            draft.unlink()
        self._uses: dict[str, _Use] = {}
        self._recent: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()
        self._ballast = volume_ballast.Ballast(pool, self._image, self._top)

    async def create(self, volume_id: str, size: int) -> None:
        await self._do("create the volume", lambda: self._create(volume_id, size))

    async def clone(self, source_id: str, volume_id: str) -> None:
        await self._do("clone the volume", lambda: self._clone(source_id, volume_id))

    def claim(self, volume_id: str) -> None:
        self._mark(volume_id).unlink(missing_ok=True)

    def drop_unclaimed(self, recorded: Collection[str]) -> None:
        """It goes by marks, so that a database restored from a backup costs no volume its data."""
        for mark in self._folder.glob("*.unclaimed"):
            if mark.stem not in recorded:
                self._image(mark.stem).unlink(missing_ok=True)
            mark.unlink()

    async def grow(self, volume_id: str, size: int) -> None:
        await self._do("grow the volume", lambda: self._grow(volume_id, size))

    async def delete(self, volume_id: str) -> None:
        await self._do("delete the volume", lambda: self._delete(volume_id))

    def files(self, volume_id: str) -> VolumeFiles:
        return VolumeFiles(lambda: self.mounted(volume_id), self._pool)

    @contextmanager
    def mounted(self, volume_id: str) -> Iterator[Path]:
        """The folder that guests get. Enter it on a worker thread."""
        use = self._use(volume_id)
        with use.lock:
            root = self._mount(volume_id, use)
            with self._lock:
                use.users += 1
        try:
            self._unmount_stale()
            yield root
        finally:
            with self._lock:
                use.users -= 1

    def close(self) -> None:
        self._ballast.close()
        for volume_id, use in list(self._uses.items()):
            self._unmount(volume_id, use)

    async def _do(self, doing: str, work: Callable[[], None]) -> None:
        try:
            await to_completion(in_thread(work))
        except OSError as error:
            raise self._pool.explain(error, doing) from error

    @contextmanager
    def _top(self, volume_id: str) -> Iterator[Path]:
        use = self._use(volume_id)
        with use.lock:
            yield self._mount(volume_id, use).parent

    def _use(self, volume_id: str) -> _Use:
        return self._uses.setdefault(volume_id, _Use())

    def _image(self, volume_id: str) -> Path:
        return self._folder / f"{volume_id}.ext4"

    def _mark(self, volume_id: str) -> Path:
        return self._folder / f"{volume_id}.unclaimed"

    @contextmanager
    def _drafted(self, volume_id: str) -> Iterator[tuple[Path, int]]:
        """A new file that becomes the volume's image if all goes well."""
        self._pool.require_room()
        draft = self._folder / f"{volume_id}.new"
        try:
            with linux.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
                yield draft, fd
                os.fsync(fd)
            if not self._image(volume_id).exists():
                self._mark(volume_id).touch()
            draft.rename(self._image(volume_id))
        finally:
            draft.unlink(missing_ok=True)
        with linux.opened(self._folder, os.O_RDONLY) as fd:
            os.fsync(fd)

    def _create(self, volume_id: str, size: int) -> None:
        volume_ballast.require_control()
        with self._drafted(volume_id) as (draft, fd):
            os.ftruncate(fd, size - size % _BLOCK)
            journal = _LARGE_JOURNAL if size >= _LARGE else ()
            run("mkfs.ext4", "-qF", *_LAYOUT, *journal, "-E", "lazy_journal_init=1", draft)

    def _clone(self, source_id: str, volume_id: str) -> None:
        with self._drafted(volume_id) as (draft, fd):
            with self.mounted(source_id) as root:
                self._copy(source_id, root, fd)
            self._unshare(draft)

    def _unshare(self, image: Path) -> None:
        """Rewrite each block now. A guest that did so later could not be told of a full disk."""
        buffer = memoryview(mmap.mmap(-1, _PIECE_BYTES))
        with linux.opened(image, os.O_RDWR | os.O_DIRECT) as fd:
            extents = list(frames.extents(fd, 0, os.fstat(fd).st_size))
            left = sum(size for _, _, size, _ in extents)
            for start, _, size, _ in extents:
                for offset in range(start, start + size, _PIECE_BYTES):
                    self._pool.require_room(left)
                    count = os.preadv(fd, [buffer[: start + size - offset]], offset)
                    left -= os.pwrite(fd, buffer[:count], offset)

    def _grow(self, volume_id: str, size: int) -> None:
        """It works on a copy, since a resize that is cut short ruins a file system."""
        use = self._use(volume_id)
        with use.lock:
            if use.users:
                raise ConflictError("The volume cannot grow while a file is being transferred")
            with self._drafted(volume_id) as (draft, fd):
                self._copy(volume_id, self._mount(volume_id, use), fd)
                self._unmount(volume_id, use)
                os.ftruncate(fd, size - size % _BLOCK)
                checked = subprocess.run(["e2fsck", "-fp", draft], capture_output=True, text=True)
                if checked.returncode > 1:  # 1 says that it repaired something
                    raise EngineError(f"The volume is damaged: {checked.stdout[-300:]}")
                run("resize2fs", draft)

    def _copy(self, volume_id: str, root: Path, to: int) -> None:
        """A reflink is atomic, so the copy is as a power cut would leave the original."""
        linux.sync_file_system(root)
        with linux.opened(self._image(volume_id), os.O_RDONLY) as image:
            linux.reflink(image, to)

    def _delete(self, volume_id: str) -> None:
        use = self._use(volume_id)
        with use.lock:
            self._image(volume_id).unlink(missing_ok=True)
            self._unmount(volume_id, use)
            with suppress(FileNotFoundError):
                (self._folder / volume_id).rmdir()
            del self._uses[volume_id]

    def _mount(self, volume_id: str, use: _Use) -> Path:
        top = self._folder / volume_id
        root = top / f"{ROOT_PREFIX}{volume_id}"
        with self._lock:
            self._recent[volume_id] = None
            self._recent.move_to_end(volume_id)
        if not use.mounted:
            if not self._image(volume_id).exists():
                raise NotFoundError("The volume's data is missing from the data folder")
            top.mkdir(0o700, exist_ok=True)
            mount_image(self._image(volume_id), top, "ext4", _MOUNT_OPTIONS)
            use.mounted = True
        if not root.exists():
            if cloned := next(top.glob(f"{ROOT_PREFIX}*"), None):
                return cloned.rename(root)
            (draft := top / "new").mkdir(exist_ok=True)
            os.chown(draft, DEFAULT_OWNER, DEFAULT_OWNER)
            draft.chmod(FOLDER_MODE)
            draft.rename(root)
        return root

    def _unmount(self, volume_id: str, use: _Use) -> None:
        with self._lock:
            self._recent.pop(volume_id, None)
        if use.mounted:
            use.mounted = False
            linux.unmount(self._folder / volume_id)

    def _unmount_stale(self) -> None:
        """Each mount costs a loop device and a kernel thread."""
        with self._lock:
            stale = list(self._recent)[:-_KEPT_MOUNTED]
        for volume_id in stale:
            if (use := self._uses.get(volume_id)) and use.lock.acquire(blocking=False):
                try:
                    if not use.users:
                        self._unmount(volume_id, use)
                finally:
                    use.lock.release()
