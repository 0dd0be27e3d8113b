"""Work that must finish even if whoever asked for it has gone."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from keiki.errors import KeikiError

T = TypeVar("T")
logger = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancelling this stops the waiting, not the work."""
        return await asyncio.shield(self.spawn(work))

    async def drain(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, KeikiError):
            logger.error("A background task failed", exc_info=error)
