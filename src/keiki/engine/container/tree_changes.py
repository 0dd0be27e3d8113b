"""How two stacks of layers differ. Only names in the layers that they do not share are visited.

The layers are guest-made, and hold still. No link is followed, and only regular files are opened.
"""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from keiki.engine.container import file_contents, linux
from keiki.engine.container.file_tree import FOLDER, READ, open_folder
from keiki.engine.container.layer_view import Folder, Leaf, Place, View
from keiki.engine.trees import Change, Names, Scope, Version
from keiki.errors import NotFoundError

_NOTHING = Folder((), None)
_FOLDERS_KEPT_OPEN = 32

_Node = Folder | Leaf


@contextmanager
def between(
    old: Sequence[Path], new: Sequence[Path], scope: Scope, check_time: Callable[[], None]
) -> Iterator[Iterator[Change]]:
    """Both are topmost first. The changes can be read until the block ends."""
    with ExitStack() as stack:
        tops = {top: stack.enter_context(linux.opened(top, FOLDER)) for top in {*old, *new}}
        before, after = (
            stack.enter_context(closing(_Side([tops[top] for top in layers])))
            for layers in (old, new)
        )
        yield _walk(before, after, scope, check_time)


class _Side(View):
    def __init__(self, tops: Sequence[int]) -> None:
        super().__init__(tops)
        self._open: dict[Place, int] = {}

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    @contextmanager
    def opened(self, place: Place) -> Iterator[int]:
        """A folder's names come one after another, so it stays open. Calls must not nest."""
        if place not in self._open:
            if len(self._open) == _FOLDERS_KEPT_OPEN:
                os.close(self._open.pop(next(iter(self._open))))
            self._open[place] = open_folder(self._tops[place.layer], place.path)
        yield self._open[place]

    def shown(self, node: _Node, name: str) -> _Node:
        """What a diff cannot show counts as absent: whiteouts, sockets and FIFOs."""
        found = self.child(node, name) if isinstance(node, Folder) else _NOTHING
        if isinstance(found, Folder):
            return found if found.places else _NOTHING
        mode = found.status.st_mode
        return found if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else _NOTHING

    def keys(self, folder: Folder) -> list[tuple[int, Names]]:
        """Its places, as the other side would know them."""
        return [(self._tops[place.layer], place.path) for place in folder.places]

    def unshared_names(self, folder: Folder, shared: set[tuple[int, Names]]) -> Iterator[str]:
        """From a place that both sides have, downwards, both show the same."""
        for place, key in zip(folder.places, self.keys(folder), strict=True):
            if key in shared:
                break
            yield from self.names(place)

    def version(self, node: _Node, name: str) -> Version | None:
        if isinstance(node, Leaf):
            status, read = node.status, partial(self.read, node, name)
            return Version(status.st_mode, (status.st_uid, status.st_gid), status.st_size, read)
        if node.places and all(
            self.shown(node, n) is _NOTHING for n in self.unshared_names(node, set())
        ):
            return Version(stat.S_IFDIR, (0, 0), 0, bytes)
        return None

    @contextmanager
    def opened_file(self, leaf: Leaf, name: str) -> Iterator[int]:
        with self.opened(leaf.place) as folder, linux.opened(name, READ, folder) as fd:
            yield fd

    def read(self, leaf: Leaf, name: str) -> bytes:
        if stat.S_ISLNK(leaf.status.st_mode):
            with self.opened(leaf.place) as folder:
                return os.readlink(os.fsencode(name), dir_fd=folder)
        with self.opened_file(leaf, name) as fd, open(fd, "rb", buffering=0, closefd=False) as file:
            return file.readall()


def _walk(
    before: _Side, after: _Side, scope: Scope, check_time: Callable[[], None]
) -> Iterator[Change]:
    old: _Node = before.root()
    new: _Node = after.root()
    for name in scope.top:
        old, new = before.shown(old, name), after.shown(new, name)
    if old is _NOTHING and new is _NOTHING:
        raise NotFoundError(
            f"Neither side has {'/' + '/'.join(scope.top)!r:.300}",
            hint="A diff follows no symbolic link and enters no volume.",
        )

    def children(path: Names, old: _Node, new: _Node) -> Iterator[tuple[Names, _Node, _Node]]:
        a, b = (node if isinstance(node, Folder) else _NOTHING for node in (old, new))
        shared = set(before.keys(a)) & set(after.keys(b))
        for name in sorted({*before.unshared_names(a, shared), *after.unshared_names(b, shared)}):
            if not scope.skips(inner := (*path, name)):
                yield inner, before.shown(a, name), after.shown(b, name)

    walking: list[Iterator[tuple[Names, _Node, _Node]]] = [iter([(scope.top, old, new)])]
    while walking:
        check_time()
        if (step := next(walking[-1], None)) is None:
            walking.pop()
            continue
        path, old, new = step
        if isinstance(old, Leaf) and isinstance(new, Leaf):
            if not _same(before, old, after, new, path[-1], check_time):
                yield Change(path, before.version(old, path[-1]), after.version(new, path[-1]))
            continue
        if not all(isinstance(node, Folder) and node.places for node in (old, new)):
            if gone := before.version(old, path[-1]):
                yield Change(path, gone, None)
            if come := after.version(new, path[-1]):
                yield Change(path, None, come)
        if any(isinstance(node, Folder) and node.places for node in (old, new)):
            walking.append(children(path, old, new))


def _same(
    before: _Side, old: Leaf, after: _Side, new: Leaf, name: str, check_time: Callable[[], None]
) -> bool:
    a, b = old.status, new.status
    if (a.st_mode, a.st_uid, a.st_gid, a.st_size) != (b.st_mode, b.st_uid, b.st_gid, b.st_size):
        return False
    if a.st_ino == b.st_ino or not a.st_size:
        return True
    if stat.S_ISLNK(a.st_mode):
        return before.read(old, name) == after.read(new, name)
    with before.opened_file(old, name) as first, after.opened_file(new, name) as second:
        return file_contents.equal(first, second, a.st_size, check_time)
