"""Read-only layers of files, kept for as long as a checkpoint or a machine uses them."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from keiki.engine.container.pool import Pool, new_name, run

MAX_DEPTH = 250
"""As many names as fit in an overlay's mount options."""


class Layers:
    """`hold` and `drop` belong to the event loop."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._users: Counter[str] = Counter()

    def folder(self, layer: str) -> Path:
        return self._pool.layers / layer

    def files(self, layer: str) -> Path:
        return self.folder(layer) / "f"

    def reserve(self) -> str:
        """The name for a new layer, held once by the caller."""
        self.hold([layer := new_name()])
        return layer

    def import_root(self, layer: str, root: Path) -> None:
        self.folder(layer).mkdir()
        run("cp", "--archive", "--reflink=auto", "--", f"{root}/.", self.files(layer))

    def hold(self, layers: Iterable[str]) -> None:
        self._users.update(layers)

    def drop(self, layers: Iterable[str]) -> None:
        for layer in layers:
            self._users[layer] -= 1
            if not self._users[layer]:
                del self._users[layer]
                self._pool.discard(self.folder(layer))

    def discard_unused(self) -> None:
        for layer in set(os.listdir(self._pool.layers)) - set(self._users):
            self._pool.discard(self.folder(layer))
