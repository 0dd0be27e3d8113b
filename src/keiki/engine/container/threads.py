"""Work that a cancelled caller must not abandon half done."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

# Not the loop's default pool: these threads enter other mount namespaces.
_threads = ThreadPoolExecutor(64, "keiki-engine")


def in_thread(
    function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> "asyncio.Future[_Result]":
    return asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)


async def both(first: Awaitable[None], second: Awaitable[None]) -> None:
    """Run the two at once. If one fails, the other still finishes before the error is raised."""
    for outcome in await asyncio.gather(first, second, return_exceptions=True):
        if outcome is not None:
            raise outcome


async def to_completion(
    work: Awaitable[_Result], undo: Callable[[_Result], Awaitable[None] | None] | None = None
) -> _Result:
    """If the caller is cancelled, let `work` finish, `undo` its result, and only then stop."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        succeeded = not task.cancelled() and not task.exception()
        if undo and succeeded and (undoing := undo(task.result())):
            await to_completion(undoing)
        raise
