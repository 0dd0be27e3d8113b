"""What a stack of layers shows, worked out without mounting it. No link is followed."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from keiki.engine.container import linux
from keiki.engine.container.file_tree import FOLDER, open_folder
from keiki.engine.container.upper_changes import OPAQUE, REDIRECT

Names = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    """A real folder of one layer."""

    layer: int
    path: Names


@dataclass(frozen=True)
class Folder:
    """A folder as a stack shows it."""

    places: tuple[Place, ...]
    goes_on_at: Names | None
    """The path at which layers beneath the stack show through, if they do."""


@dataclass(frozen=True)
class Leaf:
    place: Place
    status: os.stat_result

    @property
    def is_whiteout(self) -> bool:
        return stat.S_ISCHR(self.status.st_mode)


class View:
    """Looks names up as the kernel does, reading only the folders that it passes."""

    def __init__(self, tops: Sequence[int]) -> None:
        self._tops = tops
        self._listings: dict[Place, set[str]] = {}

    @contextmanager
    def opened(self, place: Place) -> Iterator[int]:
        fd = open_folder(self._tops[place.layer], place.path)
        try:
            yield fd
        finally:
            os.close(fd)

    def root(self, first_layer: int = 0) -> Folder:
        return Folder(tuple(Place(n, ()) for n in range(first_layer, len(self._tops))), ())

    def names(self, place: Place) -> set[str]:
        if place not in self._listings:
            with self.opened(place) as fd:
                self._listings[place] = set(os.listdir(fd))
        return self._listings[place]

    def folder_at(self, path: Names, first_layer: int = 0) -> Folder:
        folder = self.root(first_layer)
        for name in path:
            if isinstance(found := self.child(folder, name), Leaf):
                return Folder((), None)
            folder = found
        return folder

    def child(self, folder: Folder, name: str) -> Folder | Leaf:
        """A name that no layer has gives a folder with no places."""
        places: tuple[Place, ...] = ()
        for place in folder.places:
            if name not in self.names(place):
                continue
            with self.opened(place) as fd:
                if not stat.S_ISDIR((status := os.lstat(name, dir_fd=fd)).st_mode):
                    return Folder(places, None) if places else Leaf(place, status)
                with linux.opened(name, FOLDER, fd) as inner:
                    marks = os.listxattr(inner)
                    redirect = (
                        os.fsdecode(os.getxattr(inner, REDIRECT)) if REDIRECT in marks else ""
                    )
            places += (Place(place.layer, (*place.path, name)),)
            if OPAQUE in marks:
                return Folder(places, None)
            if redirect.startswith("/"):
                rest = self.folder_at(tuple(redirect[1:].split("/")), place.layer + 1)
                return Folder(places + rest.places, rest.goes_on_at)
            name = redirect or name
        return Folder(places, None if folder.goes_on_at is None else (*folder.goes_on_at, name))
