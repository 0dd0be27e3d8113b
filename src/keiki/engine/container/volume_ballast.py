"""Makes volumes look full while the disk beneath their sparse images nearly is.

Otherwise a guest's write would succeed, and be lost when it reached the image. The ballast is
ext4's own reserve, raised to the whole volume. It stops only writes that need a new block, so every
block that a file already has must be in the image, and in no other.
"""

import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

from keiki.engine.container import linux
from keiki.engine.container.pool import RESERVE_BYTES, Pool
from keiki.errors import HostError, KeikiError

T = TypeVar("T")

_SETTINGS = Path("/sys/fs/ext4")
_FASTEST_WRITER = 4 << 30
"""In bytes a second."""
_LEAST_SECONDS, _MOST_SECONDS = 0.1, 1.0
_UNWRITTEN = re.compile(r"^(?:Dirty|Writeback): +(\d+) kB", re.MULTILINE)

_log = logging.getLogger(__name__)


def require_control() -> None:
    if os.statvfs("/sys").f_flag & os.ST_RDONLY:
        raise HostError(
            "Volumes could lose data on a full disk, since /sys is read-only",
            hint="Run the server with /sys mounted writable.",
        )


class Ballast:
    def __init__(
        self,
        pool: Pool,
        image: Callable[[str], Path],
        top: Callable[[str], AbstractContextManager[Path]],
    ) -> None:
        """`image` and `top` give a volume's image, and the top of its file system."""
        self._pool = pool
        self._image = image
        self._top = top
        self._loaded: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="keiki-ballast", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        # An earlier daemon may have left ballast in the volumes of guests that still run.
        self._loaded.update(self._live())
        rest = 0.0
        while not self._closing.wait(rest):
            room = self._pool.free_bytes() - RESERVE_BYTES
            unwritten = sum(map(int, _UNWRITTEN.findall(linux.read_text("/proc/meminfo")))) << 10
            live = self._live() if room < unwritten else []
            # The host's figure covers all disks.
            room -= min(unwritten, sum(self._on_each(live, self._not_in_image)))
            if room < 0:
                self._on_each(live, self._load)
            else:
                self._on_each(list(self._loaded), self._unload)
                self._loaded.clear()
            rest = max(min(room / _FASTEST_WRITER, _MOST_SECONDS), _LEAST_SECONDS)

    def _live(self) -> list[str]:
        """The volumes that anyone has mounted."""
        names = []
        for described in Path("/sys/block").glob("loop*/loop/backing_file"):
            with suppress(OSError):
                names.append(Path(described.read_text().strip()))
        return [name.stem for name in names if self._image(name.stem).exists()]

    def _on_each(self, volume_ids: Collection[str], act: Callable[[str, Path], T]) -> list[T]:
        results = []
        for volume_id in volume_ids:
            with suppress(OSError, KeikiError), self._top(volume_id) as top:  # It may be deleted.
                results.append(act(volume_id, top))
        return results

    def _not_in_image(self, volume_id: str, top: Path) -> int:
        return max(shutil.disk_usage(top).used - self._image(volume_id).stat().st_blocks * 512, 0)

    def _load(self, volume_id: str, top: Path) -> None:
        if volume_id not in self._loaded:
            _log.warning("Volume %s takes no more data until the data disk has room", volume_id)
            self._loaded.add(volume_id)
        _reserve(top, os.statvfs(top).f_blocks)

    def _unload(self, volume_id: str, top: Path) -> None:
        _reserve(top, 0)


def _reserve(top: Path, blocks: int) -> None:
    device = top.stat().st_dev
    name = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").readlink().name
    (_SETTINGS / name / "reserved_clusters").write_text(str(blocks))
