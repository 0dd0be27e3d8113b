"""A machine's own files: the writable top of its overlay, and its captures as layers."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from keiki.engine.container import large_trees, overlay_index, seed, upper_changes
from keiki.engine.container.file_tree import Entry
from keiki.engine.container.layers import Layers, Stack
from keiki.engine.container.seed import Seed
from keiki.engine.container.threads import in_thread
from keiki.engine.container.upper_changes import RenamedFolderError, Scan


class Upper:
    def __init__(self, folder: Path, lower: tuple[str, ...], layers: Layers) -> None:
        self.folder = folder
        self.files = folder / "upper"
        self._work = folder / "work"
        self._layers = layers
        self._lower = lower
        self._captured: Stack = ()
        self._last_scan: Scan | None = None
        self._whole_links: set[str] = set()
        self._borrowed: set[bytes] = set()
        layers.hold(lower)

    def create(self, planted: Seed) -> None:
        for folder in self.files, self._work:
            os.mkdir(folder, 0o700)
        planted.plant(self.files, self._work)

    async def capture(
        self, merged_root: str, being_written: Collection[str], seed_folder: Path, *, reopened: bool
    ) -> tuple[tuple[str, ...], Seed]:
        """The layers that equal the frozen machine's files, topmost first, and their seed."""
        layers = self._layers
        with (
            layers.held(await layers.with_room(self._lower)) as lower,
            layers.held(await layers.with_room(self._captured)) as captured,
        ):
            layer = layers.reserve()
            try:
                scan, stack = await in_thread(
                    self._write_layer, layer, lower, captured, merged_root, being_written
                )
                layers.hold(stack)
                layers.drop(self._captured)
                self._captured, self._last_scan = stack, scan
            finally:
                layers.drop([layer])
        layers.flatten_if_deep(stack[1:])  # without the top, which siblings do not have in common
        seeded = being_written if reopened else ()
        collected = await in_thread(Seed.collect, self.files, scan, seeded, seed_folder)
        self._borrowed.update(collected.borrowed)
        return stack, collected

    def pin_borrowed(self) -> None:
        """Call once the machine is dead, before its folder is discarded."""
        if self._borrowed:
            seed.pin(self._borrowed, self._layers.pins.folder)

    def origins(self) -> set[bytes]:
        """The inodes whose numbers its files show."""
        try:
            names = os.listdir(self._work / "index")
        except FileNotFoundError:
            return set()
        return {bytes.fromhex(name) for name in names if not name.startswith("#")}

    def release(self) -> None:
        self._layers.drop(self._captured + self._lower)

    def _write_layer(
        self,
        layer: str,
        lower: Stack,
        captured: Stack,
        merged_root: str,
        being_written: Collection[str],
    ) -> tuple[Scan, Stack]:
        overlay_index.pull_up_hard_links(self._work / "index", merged_root, self._whole_links)
        scan = upper_changes.scan(self.files, being_written)
        wanted: Entry | None = scan.root
        beneath = lower
        if self._last_scan:
            with suppress(RenamedFolderError):
                wanted, beneath = upper_changes.changes(scan, self._last_scan), captured
        if wanted is None:
            return scan, beneath
        self._layers.files(layer).mkdir(parents=True)
        large_trees.copy(self.files, self._layers.files(layer), wanted)
        return scan, (layer, *beneath)
