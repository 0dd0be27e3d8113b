"""Keeps the inodes whose numbers a seed shows, after the folders that held them have gone."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path

from keiki.engine.container import linux, overlay_index, seed, upper_changes
from keiki.engine.container.file_tree import FOLDER
from keiki.engine.container.pool import Pool
from keiki.engine.container.threads import in_thread
from keiki.errors import EngineError

_GATHER_SECONDS = 0.2

_log = logging.getLogger(__name__)


class Pins:
    """Belongs to the event loop."""

    def __init__(self, pool: Pool) -> None:
        self.folder = pool.path / "pins"
        self.folder.mkdir(0o700, exist_ok=True)
        self.wanted: Callable[[], set[bytes]] = set
        """Gives every origin that is in use. It is called on a worker thread."""
        self._pool = pool
        self._retiring: list[tuple[Path, Path]] = []
        self._due = False
        self._task: asyncio.Task[None] | None = None

    def retire(self, folder: Path, files: Path) -> None:
        """Discard `folder`, once the wanted inodes among its `files` are pinned."""
        self._retiring.append((folder, files))
        self.review()

    def review(self) -> None:
        """Some origin may have lost its last user."""
        self._due = True
        self._task = self._task or asyncio.create_task(self._run())

    async def settle(self) -> None:
        if self._task:
            await self._task

    async def _run(self) -> None:
        while self._due:
            await asyncio.sleep(_GATHER_SECONDS)
            self._due, retiring, self._retiring = False, self._retiring, []
            try:
                await in_thread(self._tidy, retiring)
            except OSError as error:
                _log.warning("Some files stay until the next start: %s", error)
        self._task = None

    def _tidy(self, retiring: list[tuple[Path, Path]]) -> None:
        # Listed first: a pin that is made from here on may be for a seed that is not yet known.
        pinned = set(os.listdir(self.folder))
        wanted = self.wanted() if pinned or retiring else set()
        for name in pinned - {origin.hex() for origin in wanted}:
            (self.folder / name).unlink()
        by_number = self._by_number(wanted) if retiring else {}
        for folder, files in retiring:
            if by_number:
                seed.pin([by_number[n] for n in _numbers(files) & by_number.keys()], self.folder)
            self._pool.discard(folder)

    def _by_number(self, origins: set[bytes]) -> dict[int, bytes]:
        found = {}
        with linux.opened(self.folder, FOLDER) as pool:
            for origin in origins:
                if (fd := overlay_index.open_origin(pool, origin)) is not None:
                    found[os.fstat(fd).st_ino] = origin
                    os.close(fd)
        return found


def _numbers(files: Path) -> set[int]:
    try:
        root = upper_changes.scan(files).root
    except (FileNotFoundError, EngineError):  # half made, or too deep to have been captured
        return set()
    return {entry.status.st_ino for entry in upper_changes.entries(root) if entry.status}
