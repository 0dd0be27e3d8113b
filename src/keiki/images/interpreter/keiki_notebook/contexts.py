"""A context is one Jupyter kernel, which runs one cell at a time."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from . import sandbox
from .events import Event, error_event, event_of

HOME = "/home/user"
MAX_CONTEXTS = 256

_START_SECONDS = 50
_POLL_SECONDS = 0.25
_INTERRUPT_AGAIN_SECONDS = 1
_SYNONYMS = {"js": "javascript", "ts": "typescript", "python3": "python", "sh": "bash"}

Send = Callable[[Event], Awaitable[None]]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Kernel:
    def __init__(self, name: str) -> None:
        self._manager = AsyncKernelManager(kernel_name=name)
        self._stopped = False

    async def start(self, cwd: str) -> None:
        await self._manager.start_kernel(cwd=cwd, env=os.environ | sandbox.environment())
        self._client = self._manager.client()
        # Output that the client is slow to take must wait, not be dropped.
        self._client.context.rcvhwm = 0
        self._client.start_channels(stdin=False, hb=False, control=False)
        try:
            await self._client.wait_for_ready(_START_SECONDS)
        except RuntimeError as error:
            await self.stop()
            raise Refusal(500, f"The kernel did not start: {error}") from None

    async def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            await self._manager.shutdown_kernel(now=True)

    def close(self) -> None:
        """Once no cell reads from it."""
        self._client.stop_channels()

    async def is_alive(self) -> bool:
        return not self._stopped and bool(await self._manager.is_alive())

    async def run(self, code: str, env: dict[str, str], send: Send, left: asyncio.Event) -> None:
        """Until the kernel is idle again. Once `left` is set, the cell is interrupted."""
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata={"env": env})
        self._client.shell_channel.send(request)
        loop, channel = asyncio.get_running_loop(), self._client.iopub_channel
        began, next_interrupt = False, 0.0
        while True:
            if began and left.is_set() and loop.time() >= next_interrupt and await self.is_alive():
                next_interrupt = loop.time() + _INTERRUPT_AGAIN_SECONDS
                await self._manager.interrupt_kernel()
            if not await channel.socket.poll(_POLL_SECONDS * 1000):
                if await self.is_alive():
                    continue
                await send(self._ending())
                return
            message = await channel.get_msg()
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            began = True
            if message["content"].get("execution_state") == "idle":
                while await self._client.shell_channel.msg_ready():  # Replies say nothing new.
                    await self._client.shell_channel.get_msg()
                return
            if event := event_of(message):
                await send(event)
            await asyncio.sleep(0)

    def _ending(self) -> Event:
        if self._stopped:
            return error_event("ContextRestarting", "The context was restarted or removed")
        cause = "The kernel died, maybe for lack of memory. The next cell starts a new one"
        return error_event("KernelDied", cause)


class Context:
    def __init__(self, language: str, kernel_name: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self._kernel_name = kernel_name
        self._cwd = cwd
        self._kernel: Kernel | None = None
        self._turn = asyncio.Lock()
        self._removed = False
        self._cells: set[asyncio.Task[None]] = set()

    def describe(self) -> dict[str, Any]:
        return {"id": self.id, "language": self.language, "cwd": self._cwd}

    async def execute(self, code: str, env: dict[str, str], send: Send) -> None:
        """Cancelling it interrupts the cell, which keeps its turn until it has stopped."""
        left = asyncio.Event()

        async def send_while_wanted(event: Event) -> None:
            if not left.is_set():
                sending = asyncio.ensure_future(send(event))
                leaving = asyncio.ensure_future(left.wait())
                await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
                leaving.cancel()
                if not sending.cancel() and sending.exception():
                    left.set()

        async def cell() -> None:
            async with self._turn:
                if not left.is_set():
                    await (await self._live_kernel()).run(code, env, send_while_wanted, left)

        self._cells.add(task := asyncio.create_task(cell()))
        task.add_done_callback(self._cells.discard)
        try:
            await asyncio.shield(task)
        finally:
            left.set()

    async def restart(self) -> None:
        if self._kernel:
            await self._kernel.stop()
        async with self._turn:
            await self._live_kernel()

    async def remove(self) -> None:
        self._removed = True
        if self._kernel:
            await self._kernel.stop()
        async with self._turn:
            await self._drop_kernel()

    async def _live_kernel(self) -> Kernel:
        if self._removed:
            raise Refusal(404, f"Context {self.id} not found")
        if self._kernel is None or not await self._kernel.is_alive():
            await self._drop_kernel()
            kernel = Kernel(self._kernel_name)
            await kernel.start(self._cwd)
            self._kernel = kernel
        return self._kernel

    async def _drop_kernel(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            await kernel.stop()
            kernel.close()


class Contexts:
    def __init__(self) -> None:
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._choosing = asyncio.Lock()

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def get(self, context_id: str) -> Context:
        if context := self._by_id.get(context_id):
            return context
        raise Refusal(404, f"Context {context_id[:100]} not found")

    async def default(self, language: str | None) -> Context:
        language = _canonical(language)
        if language not in self._defaults:
            async with self._choosing:
                if language not in self._defaults:
                    self._defaults[language] = await self.create(language, HOME)
        return self._defaults[language]

    def reserve_default(self, language: str) -> None:
        """Clients find it listed, and its first cell starts its kernel."""
        context = Context(language, _kernel_for(language), HOME)
        self._by_id[context.id] = self._defaults[language] = context

    async def create(self, language: str | None, cwd: str) -> Context:
        language, cwd = _canonical(language), os.path.normpath(os.path.join(HOME, cwd))
        if len(self._by_id) >= MAX_CONTEXTS:
            raise Refusal(429, f"A sandbox has at most {MAX_CONTEXTS} contexts")
        if not os.path.isdir(cwd):
            raise Refusal(400, f"{cwd} is not a directory")
        context = Context(language, _kernel_for(language), cwd)
        await context.restart()
        self._by_id[context.id] = context
        return context

    async def remove(self, context_id: str) -> None:
        context = self._by_id.pop(self.get(context_id).id)
        if self._defaults.get(context.language) is context:
            del self._defaults[context.language]
        await context.remove()


def _canonical(language: str | None) -> str:
    name = (language or "python").strip().lower()
    return _SYNONYMS.get(name, name)


def _kernel_for(language: str) -> str:
    """Any installed Jupyter kernel serves, by its name or its language."""
    specs = KernelSpecManager(ensure_native_kernel=False).get_all_specs()
    kernels = {each["spec"]["language"].lower(): name for name, each in specs.items()}
    for name in (f"keiki-{language}", language, kernels.get(language)):
        if name in specs:
            return str(name)
    raise Refusal(
        400,
        f"No kernel for {language[:50]!r} is installed, only for {', '.join(sorted(kernels))}. "
        "Install a Jupyter kernel for it in the sandbox or its template.",
    )
