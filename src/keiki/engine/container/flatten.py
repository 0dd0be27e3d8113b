"""Merges layers into one that overlayfs shows exactly as it showed them.

Files are copied by reflink. Hard links would be cheaper, but would change the link counts that
the guests of the old layers see.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.file_tree import FOLDER, Copier, Entry, copy_metadata, open_folder
from keiki.engine.container.upper_changes import MAX_NESTING, OPAQUE, REDIRECT
from keiki.errors import EngineError

_Names = tuple[str, ...]


def merge(layers: Sequence[Path], beneath: Sequence[Path], target: Path) -> None:
    """Fill the empty folder `target`, which will lie on `beneath`. Both are topmost first."""
    with ExitStack() as stack:
        above, below = (
            _Stack([stack.enter_context(linux.opened(top, FOLDER)) for top in tops])
            for tops in (layers, beneath)
        )
        fd = stack.enter_context(linux.opened(target, FOLDER))
        _Merger(above, below, Copier(fd)).fill(above.root(), below.root(), fd, (), {})


@dataclass(frozen=True)
class _Place:
    """A real folder of one layer."""

    layer: int
    path: _Names


@dataclass(frozen=True)
class _Folder:
    """A folder as a stack shows it."""

    places: tuple[_Place, ...]
    goes_on_at: _Names | None
    """The path at which layers beneath the stack show through, if they do."""


@dataclass(frozen=True)
class _Leaf:
    place: _Place
    status: os.stat_result

    @property
    def is_whiteout(self) -> bool:
        return stat.S_ISCHR(self.status.st_mode)


class _Stack:
    """Looks names up as the kernel does, reading only the folders that it passes."""

    def __init__(self, tops: Sequence[int]) -> None:
        self._tops = tops
        self._listings: dict[_Place, set[str]] = {}

    @contextmanager
    def opened(self, place: _Place) -> Iterator[int]:
        fd = open_folder(self._tops[place.layer], place.path)
        try:
            yield fd
        finally:
            os.close(fd)

    def root(self, first_layer: int = 0) -> _Folder:
        return _Folder(tuple(_Place(n, ()) for n in range(first_layer, len(self._tops))), ())

    def names(self, place: _Place) -> set[str]:
        if place not in self._listings:
            with self.opened(place) as fd:
                self._listings[place] = set(os.listdir(fd))
        return self._listings[place]

    def folder_at(self, path: _Names, first_layer: int = 0) -> _Folder:
        folder = self.root(first_layer)
        for name in path:
            if isinstance(found := self.child(folder, name), _Leaf):
                return _Folder((), None)
            folder = found
        return folder

    def child(self, folder: _Folder, name: str) -> _Folder | _Leaf:
        """A name that no layer has gives a folder with no places."""
        places: tuple[_Place, ...] = ()
        for place in folder.places:
            if name not in self.names(place):
                continue
            with self.opened(place) as fd:
                if not stat.S_ISDIR((status := os.lstat(name, dir_fd=fd)).st_mode):
                    return _Folder(places, None) if places else _Leaf(place, status)
                with linux.opened(name, FOLDER, fd) as inner:
                    marks = os.listxattr(inner)
                    redirect = (
                        os.fsdecode(os.getxattr(inner, REDIRECT)) if REDIRECT in marks else ""
                    )
            places += (_Place(place.layer, (*place.path, name)),)
            if OPAQUE in marks:
                return _Folder(places, None)
            if redirect.startswith("/"):
                rest = self.folder_at(tuple(redirect[1:].split("/")), place.layer + 1)
                return _Folder(places + rest.places, rest.goes_on_at)
            name = redirect or name
        return _Folder(places, None if folder.goes_on_at is None else (*folder.goes_on_at, name))


@dataclass(frozen=True)
class _Merger:
    above: _Stack
    below: _Stack
    copier: Copier

    def fill(
        self, folder: _Folder, under: _Folder, target: int, path: _Names, marks: dict[str, bytes]
    ) -> None:
        """`under` is what will show through `target`."""
        if len(path) > MAX_NESTING:
            raise EngineError(f"Folders are nested more than {MAX_NESTING} deep")
        hidden = {name for place in under.places for name in self.below.names(place)}
        for name in {name for place in folder.places for name in self.above.names(place)}:
            found = self.above.child(folder, name)
            if isinstance(found, _Folder):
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
        self, parent: _Folder, parent_under: _Folder, folder: _Folder, name: str, hides: bool
    ) -> tuple[_Folder, dict[str, bytes]]:
        """What shows through a folder, and the marks that make it so."""
        if (at := folder.goes_on_at) is not None:
            moved = parent.goes_on_at is None or at != (*parent.goes_on_at, name)
            under = self.below.folder_at(at) if moved else self.below.child(parent_under, name)
            if isinstance(under, _Folder) and under.places:
                return under, {REDIRECT: os.fsencode("/" + "/".join(at))} if moved else {}
        return _Folder((), None), {OPAQUE: b"y"} if hides else {}
