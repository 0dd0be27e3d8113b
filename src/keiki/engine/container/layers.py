"""Read-only layers of files, kept for as long as a checkpoint or a machine uses them.

A deep stack is flattened in the background. Those who have it keep it, and captures from then on
lie on the shorter one, so the old layers go with their last user.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from keiki.engine.container import flatten, metrics, upper_changes
from keiki.engine.container.pins import Pins
from keiki.engine.container.pool import Pool, new_name, run
from keiki.engine.container.threads import in_thread
from keiki.errors import EngineError, KeikiError

MAX_DEPTH = 250
"""As many names as fit in an overlay's mount options."""

Stack = tuple[str, ...]
"""Topmost first, down to an imported root. Stacks with the same top show the same files."""

_FLATTEN_AT = 16
# A layer is not merged with those above it while it has this many times their files. So a large one
# is not copied again for every few small ones, and a diff of the small ones need not read it.
_HEAVIER = 4
_ALWAYS_MERGED_FILES = 256
_SUPERSEDED = "superseded"

_log = logging.getLogger(__name__)


class Layers:
    """All but `folder`, `files` and `import_root` belong to the event loop."""

    def __init__(self, pool: Pool) -> None:
        self.pins = Pins(pool)
        self.trusted: set[str] = set()
        """Made, or checked against its checksum, since the daemon started."""
        self._pool = pool
        self._users: Counter[str] = Counter()
        self._file_counts: dict[str, int] = {}
        self._shorter: dict[str, Stack] = {}
        self._flattening: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    def folder(self, layer: str) -> Path:
        return self._pool.layers / layer

    def files(self, layer: str) -> Path:
        return self.folder(layer) / "f"

    def reserve(self) -> str:
        """The name for a new layer, held once by the caller."""
        self.hold([layer := new_name()])
        self.trusted.add(layer)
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
                self._discard(layer)
                self.drop(self._shorter.pop(layer, ()))

    @contextmanager
    def held(self, layers: Stack) -> Iterator[Stack]:
        self.hold(layers)
        try:
            yield layers
        finally:
            self.drop(layers)

    def discard_unused(self) -> None:
        for layer in set(os.listdir(self._pool.layers)) - set(self._users):
            self._discard(layer)

    def shortest(self, stack: Stack) -> Stack:
        """The same files, in as few layers as there are by now."""
        depth = 0
        while depth < len(stack):
            if shorter := self._shorter.get(stack[depth]):
                stack = stack[:depth] + shorter
            else:
                depth += 1
        return stack

    async def with_room(self, stack: Stack) -> Stack:
        """`shortest`, for a layer to be put on. Waits only if flattening has fallen far behind."""
        while len(short := self.shortest(stack)) >= MAX_DEPTH:
            await asyncio.shield(self.flatten(short))
            if self.shortest(stack) == short:
                raise EngineError(f"The sandbox has {MAX_DEPTH} layers, which cannot be merged")
        return short

    def flatten_if_deep(self, stack: Stack) -> None:
        if len(stack) >= _FLATTEN_AT:
            self.flatten(stack)

    def flatten(self, stack: Stack) -> asyncio.Task[None]:
        """Begin to, unless that is under way for some part of it."""
        for layer in stack:
            if layer in self._flattening:
                return self._flattening[layer]
        self.hold(stack)
        task = self._flattening[stack[0]] = asyncio.create_task(self._flatten(stack))
        return task

    async def settle(self) -> None:
        """Finish the work in the background."""
        await asyncio.gather(*self._flattening.values())
        await self.pins.settle()

    async def _flatten(self, stack: Stack) -> None:
        merged = self.reserve()
        try:
            async with self._turn:
                # Otherwise all its users have gone, or another has flattened it meanwhile.
                if self._users[stack[0]] > 1 and self.shortest(stack) == stack:
                    with metrics.PHASE_SECONDS.labels("flatten").time():
                        top, shorter = await in_thread(self._merge, stack, merged)
                    self.hold(shorter)
                    self._shorter[top] = shorter
        except (OSError, KeikiError) as error:
            _log.warning("%d layers were not flattened: %s", len(stack), error)
        finally:
            del self._flattening[stack[0]]
            self.drop((merged, *stack))

    def _merge(self, stack: Stack, merged: str) -> tuple[str, Stack]:
        """The topmost layer that was merged, and the stack that stands for it."""
        self._pool.require_room()
        part = _longest_part([self._count_files(layer) for layer in stack[:-1]])
        above, beneath = stack[part.start : part.stop], stack[part.stop :]
        self.files(merged).mkdir(parents=True)
        flatten.merge([*map(self.files, above)], [*map(self.files, beneath)], self.files(merged))
        for layer in above:
            (self.folder(layer) / _SUPERSEDED).touch()
        return above[0], (merged, *beneath)

    def _count_files(self, layer: str) -> int:
        if layer not in self._file_counts:
            root = upper_changes.scan(self.files(layer)).root
            self._file_counts[layer] = sum(1 for _ in upper_changes.entries(root))
        return self._file_counts[layer]

    def _discard(self, layer: str) -> None:
        self.trusted.discard(layer)
        self._file_counts.pop(layer, None)
        if (self.folder(layer) / _SUPERSEDED).exists():
            self.pins.retire(self.folder(layer), self.files(layer))
        else:
            self._pool.discard(self.folder(layer))


def _longest_part(counts: Sequence[int]) -> range:
    """Each heavy layer begins a part. `counts` are the layers' files, topmost first."""
    starts, files = [0], 0
    for depth, count in enumerate(counts):
        if depth and count > max(_HEAVIER * files, _ALWAYS_MERGED_FILES):
            starts.append(depth)
            files = 0
        files += count
    return max(map(range, starts, [*starts[1:], len(counts)]), key=len)
