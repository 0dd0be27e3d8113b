"""Holds and compares stacks of layers, by name."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import TypeVar

from keiki.engine.container import tree_changes
from keiki.engine.container.layers import Layers, Stack
from keiki.engine.container.threads import in_thread, to_completion
from keiki.engine.trees import Change, Scope
from keiki.errors import EngineError, InvalidError

T = TypeVar("T")

_AT_ONCE = 4


def name_of(stack: Stack) -> str:
    return ":".join(stack)


class LayerTrees:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def hold(self, tree: str) -> None:
        self._layers.hold(tree.split(":"))

    def drop(self, tree: str) -> None:
        self._layers.drop(tree.split(":"))

    async def compare(
        self, old: str, new: str, scope: Scope, consume: Callable[[Iterator[Change]], T]
    ) -> T:
        layers, abandoned = self._layers, threading.Event()
        # One side may lie on layers that were flattened since the other was captured.
        stacks = tuple(old.split(":")), tuple(new.split(":"))
        forms = product(*((stack, layers.shortest(stack)) for stack in stacks))
        before, after = min(forms, key=lambda pair: len(set(pair[0]) ^ set(pair[1])))

        def work() -> T:
            deadline = time.monotonic() + scope.seconds

            def check_time() -> None:
                if abandoned.is_set() or time.monotonic() > deadline:
                    raise InvalidError(
                        f"The comparison takes more than {scope.seconds:g} s",
                        hint="Narrow it with path or exclude.",
                    )

            folders = ([*map(layers.files, stack)] for stack in (before, after))
            try:
                with tree_changes.between(next(folders), next(folders), scope, check_time) as found:
                    return consume(found)
            except OSError as error:
                raise EngineError(f"Cannot read the sandbox's files: {error.strerror}") from error

        with layers.held(before), layers.held(after):
            async with self._turns:
                running = in_thread(work)
                try:
                    await asyncio.wait([running])
                finally:
                    abandoned.set()
                    await to_completion(asyncio.gather(running, return_exceptions=True))
                return running.result()
