"""A machine's own files: the writable top of its overlay, and its captures as layers."""

import os
from collections.abc import Collection
from pathlib import Path

from keiki.engine.container import overlay_index, seed, upper_changes
from keiki.engine.container.file_tree import Entry, copy_tree
from keiki.engine.container.layers import MAX_DEPTH, Layers
from keiki.engine.container.seed import Seed
from keiki.engine.container.threads import in_thread
from keiki.engine.container.upper_changes import RenamedFolderError, Scan
from keiki.errors import EngineError

# After this many captures of one machine, the next one replaces them all.
_MAX_STACKED_CAPTURES = 32


class Upper:
    def __init__(self, folder: Path, lower: tuple[str, ...], layers: Layers) -> None:
        self.folder = folder
        self.files = folder / "upper"
        self._work = folder / "work"
        self._layers = layers
        self._lower = lower
        self._captures: tuple[str, ...] = ()
        self._last_scan: Scan | None = None
        self._whole_links: set[str] = set()
        self._borrowed: dict[str, set[bytes]] = {}
        layers.hold(lower)

    def create(self, planted: Seed) -> None:
        for folder in self.files, self._work:
            os.mkdir(folder, 0o700)
        planted.plant(self.files, self._work)

    async def capture(
        self, merged_root: str, being_written: Collection[str], seed_folder: Path, *, reopened: bool
    ) -> tuple[tuple[str, ...], Seed]:
        """The layers that equal the frozen machine's files, topmost first, and their seed."""
        if len(self._lower) >= MAX_DEPTH:
            raise EngineError(f"The sandbox is at the limit of {MAX_DEPTH} layers of forks")
        layer = self._layers.reserve()
        try:
            scan, captures = await in_thread(self._write_layer, layer, merged_root, being_written)
            self._layers.hold(captures)
            self._layers.drop(self._captures)
            self._captures, self._last_scan = captures, scan
        finally:
            self._layers.drop([layer])
        seeded = being_written if reopened else ()
        collected = await in_thread(Seed.collect, self.files, scan, seeded, seed_folder)
        if collected.borrowed:
            self._borrowed.setdefault(captures[0], set()).update(collected.borrowed)
        return captures + self._lower, collected

    def pin_borrowed(self) -> None:
        """Call once the machine is dead, before its folder is discarded."""
        for layer, origins in self._borrowed.items():
            try:
                seed.pin(origins, self._layers.folder(layer) / "pins")
            except FileNotFoundError:
                continue  # nothing uses that layer any more

    def release(self) -> None:
        self._layers.drop(self._captures + self._lower)

    def _write_layer(
        self, layer: str, merged_root: str, being_written: Collection[str]
    ) -> tuple[Scan, tuple[str, ...]]:
        overlay_index.pull_up_hard_links(self._work / "index", merged_root, self._whole_links)
        scan = upper_changes.scan(self.files, being_written)
        wanted, beneath = self._choose(scan)
        if wanted is None:
            return scan, beneath
        self._layers.files(layer).mkdir(parents=True)
        copy_tree(self.files, self._layers.files(layer), wanted)
        return scan, (layer, *beneath)

    def _choose(self, scan: Scan) -> tuple[Entry | None, tuple[str, ...]]:
        """What the new layer holds, and the earlier captures that stay beneath it."""
        room = min(_MAX_STACKED_CAPTURES, MAX_DEPTH - len(self._lower))
        if self._last_scan and len(self._captures) < room:
            try:
                return upper_changes.changes(scan, self._last_scan), self._captures
            except RenamedFolderError:
                pass
        return scan.root, ()
