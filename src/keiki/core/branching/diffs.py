"""How a sandbox's files differ from its fork point's, a snapshot's or another sandbox's."""

import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, TypeVar

from keiki.core import metrics
from keiki.core.branching import git_patch, own_files
from keiki.core.errors import SandboxNotFoundError
from keiki.core.instance import Instance
from keiki.core.policy import Operation, Principal
from keiki.core.snapshots import Snapshots
from keiki.core.supervisor import Supervisor
from keiki.engine.interface import Engine
from keiki.engine.trees import Change, Names, Scope
from keiki.errors import InvalidError, NotFoundError

T = TypeVar("T")

MAX_CHANGES = 1_000_000
MAX_PATH_CHARACTERS = 96 << 20
"""Of all changes together."""
MAX_PATCHED_BYTES = 128 << 20
MAX_SECONDS = 50
"""Clients give up on a request after 60."""
_LONGEST_MATCHED = 4096
_NARROW = "Narrow it with path or exclude."


@dataclass(frozen=True)
class DiffQuery:
    against: str | None = None
    """A sandbox or a snapshot. None is the moment at which the sandbox was forked or created."""
    path: str = "/"
    exclude: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Difference:
    path: str
    kind: Literal["added", "modified", "deleted"]


class Diffs:
    def __init__(self, engine: Engine, supervisor: Supervisor, snapshots: Snapshots) -> None:
        self._engine = engine
        self._supervisor = supervisor
        self._snapshots = snapshots

    async def changes(
        self, caller: Principal, sandbox_id: str, query: DiffQuery
    ) -> list[Difference]:
        return await self._compare(
            caller, sandbox_id, query, lambda _: False, lambda found: [*map(_difference, found)]
        )

    async def patch(self, caller: Principal, sandbox_id: str, query: DiffQuery) -> bytes:
        depth = len(_names(query.path))

        def write(changes: Iterator[Change]) -> bytes:
            files, size = [], 0
            for change in changes:
                name = os.fsencode("/".join(change.path[depth:] or change.path[-1:]))
                size += sum(v.size + 2 * len(name) for v in (change.old, change.new) if v)
                if size > MAX_PATCHED_BYTES:
                    raise InvalidError(
                        f"A patch covers at most {MAX_PATCHED_BYTES >> 20} MiB of old and new "
                        f"content, and passes that at {_difference(change).path!r:.300}",
                        hint=_NARROW,
                    )
                files.append(git_patch.of_file(name, change.old, change.new))
            return b"".join(files)

        return await self._compare(caller, sandbox_id, query, git_patch.is_refused, write)

    async def _compare(
        self,
        caller: Principal,
        sandbox_id: str,
        query: DiffQuery,
        unwanted: Callable[[str], bool],
        consume: Callable[[Iterator[Change]], T],
    ) -> T:
        caller.require(Operation.EXEC)  # As for reading a file
        instance = self._supervisor.find(sandbox_id, caller.team.id)
        instance.require_alive()
        top = _names(query.path)
        patterns = [pattern.strip().rstrip("/") for pattern in query.exclude]
        by_name = _matcher([each for each in patterns if "/" not in each])
        by_path = _matcher(
            [each.removeprefix("./").lstrip("/") for each in patterns if "/" in each]
        )
        hidden = own_files.PATHS | {_names(mount.path) for mount in instance.sandbox.mounts}

        def skips(path: Names) -> bool:
            name, inside = path[-1], "/".join(path[len(top) :])
            return path in hidden or unwanted(name) or by_name(name) or by_path(inside)

        with ExitStack() as stack, metrics.measured("diff"):
            if query.against is None:
                old = instance.sandbox.first_tree
            else:
                old = await self._tree_of(caller, query.against, stack)
            new = await self._tree_now(instance, stack)
            instance.require_alive()  # So it still holds its first tree.
            return await self._engine.trees.compare(
                old,
                new,
                Scope(top, skips, MAX_SECONDS),
                lambda changes: consume(_bounded(own_files.without_marks(changes))),
            )

    async def _tree_of(self, caller: Principal, reference: str, stack: ExitStack) -> str:
        try:
            other = self._supervisor.find(reference, caller.team.id)
            return await self._tree_now(other, stack)
        except SandboxNotFoundError:
            stored = self._snapshots.find(caller.team, reference)
        if stored is None:
            raise NotFoundError(f"No sandbox or snapshot {reference!r:.300} was found")
        return stack.enter_context(stored.held.share()).tree

    async def _tree_now(self, instance: Instance, stack: ExitStack) -> str:
        return stack.enter_context(await self._supervisor.capture(instance, memory=False)).tree


def _names(path: str) -> Names:
    names = tuple(name for name in path.split("/") if name not in ("", "."))
    if not path.startswith("/") or ".." in names:
        raise InvalidError(f"The path {path!r:.300} must be absolute, without '..'")
    return names


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    pattern = re.compile("|".join(fnmatch.translate(each) for each in patterns if each) or "(?!)")
    return lambda text: len(text) <= _LONGEST_MATCHED and pattern.match(text) is not None


def _bounded(changes: Iterator[Change]) -> Iterator[Change]:
    characters = 0
    for count, change in enumerate(changes, 1):
        characters += sum(map(len, change.path)) + len(change.path)
        if count > MAX_CHANGES or characters > MAX_PATH_CHARACTERS:
            raise InvalidError(
                f"A diff has at most {MAX_CHANGES} changes, "
                f"and {MAX_PATH_CHARACTERS >> 20} MiB of their paths",
                hint=_NARROW,
            )
        yield change


def _difference(change: Change) -> Difference:
    version = change.old or change.new
    assert version
    path = "/".join(("", *change.path, *([""] if stat.S_ISDIR(version.mode) else ())))
    text = os.fsencode(path).decode(errors="backslashreplace")
    if change.old and change.new:
        return Difference(text, "modified")
    return Difference(text, "deleted" if change.old else "added")
