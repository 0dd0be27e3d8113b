"""Merges layers into one that overlayfs shows exactly as it showed them.

Files are copied by reflink. Hard links would be cheaper, but would change the link counts that
the guests of the old layers see.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.file_tree import FOLDER, Copier, Entry, copy_metadata
from keiki.engine.container.layer_view import Folder, Names, View
from keiki.engine.container.upper_changes import MAX_NESTING, OPAQUE, REDIRECT
from keiki.errors import EngineError


def merge(layers: Sequence[Path], beneath: Sequence[Path], target: Path) -> None:
    """Fill the empty folder `target`, which will lie on `beneath`. Both are topmost first."""
    with ExitStack() as stack:
        above, below = (
            View([stack.enter_context(linux.opened(top, FOLDER)) for top in tops])
            for tops in (layers, beneath)
        )
        fd = stack.enter_context(linux.opened(target, FOLDER))
        _Merger(above, below, Copier(fd)).fill(above.root(), below.root(), fd, (), {})


@dataclass(frozen=True)
class _Merger:
    above: View
    below: View
    copier: Copier

    def fill(
        self, folder: Folder, under: Folder, target: int, path: Names, marks: dict[str, bytes]
    ) -> None:
        """`under` is what will show through `target`."""
        if len(path) > MAX_NESTING:
            raise EngineError(f"Folders are nested more than {MAX_NESTING} deep")
        hidden = {name for place in under.places for name in self.below.names(place)}
        for name in {name for place in folder.places for name in self.above.names(place)}:
            found = self.above.child(folder, name)
            if isinstance(found, Folder):
                inner_under, inner_marks = self._ground(folder, under, found, name, name in hidden)
                os.mkdir(name, 0o700, dir_fd=target)
                with linux.opened(name, FOLDER, target) as inner:
                    self.fill(found, inner_under, inner, (*path, name), inner_marks)
            # A whiteout that hides nothing would be listed in a folder that only one layer has.
            elif name in hidden or not found.is_whiteout:
                with self.above.opened(found.place) as source:
                    self.copier.copy_leaf(source, target, Entry(found.status), (*path, name))
        with self.above.opened(folder.places[0]) as source:
            copy_metadata(source, target, Entry(os.fstat(source), marks=marks))

    def _ground(
        self, parent: Folder, parent_under: Folder, folder: Folder, name: str, hides: bool
    ) -> tuple[Folder, dict[str, bytes]]:
        """What shows through a folder, and the marks that make it so."""
        if (at := folder.goes_on_at) is not None:
            moved = parent.goes_on_at is None or at != (*parent.goes_on_at, name)
            under = self.below.folder_at(at) if moved else self.below.child(parent_under, name)
            if isinstance(under, Folder) and under.places:
                return under, {REDIRECT: os.fsencode("/" + "/".join(at))} if moved else {}
        return Folder((), None), {OPAQUE: b"y"} if hides else {}
