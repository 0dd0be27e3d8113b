"""Wait for a condition. The timeouts only end a test that has already failed."""

import asyncio
import inspect
import time


def wait_until(condition, what="the condition", *, timeout=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return value


async def eventually(condition, what="the condition", *, timeout=60):
    """`wait_until` for async tests. `condition` may return an awaitable."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        await asyncio.sleep(0.02)
