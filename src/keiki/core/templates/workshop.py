"""The sandboxes that builds run in. They count as their caller's, and no client can see them."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from keiki.core.admission import Admission
from keiki.core.agent import Agent, Command, Exit, Output, ProcessStream
from keiki.core.held import Held
from keiki.core.ids import new_id
from keiki.core.policy import Principal
from keiki.core.records import Lifecycle, Network
from keiki.core.sandbox import Sandbox
from keiki.core.supervisor import Supervisor
from keiki.core.templates.build_log import BuildLog
from keiki.core.templates.plan import Action, shell
from keiki.core.templates.records import Start
from keiki.engine.interface import Resources
from keiki.errors import KeikiError

READY_SECONDS = 600
UNWATCHED_START_SECONDS = 20
"""How long a start command gets when no ready command says that it is up."""

_INPUT_BYTES = 1 << 20


class StepError(KeikiError):
    """A build's command failed."""


@dataclass(frozen=True)
class Order:
    """Whom the work is for, and in what kind of sandbox."""

    caller: Principal
    template_id: str
    resources: Resources
    network: Network
    log: BuildLog


class Workshop:
    """Each method boots a sandbox of its own, so that a cached layer is all that a step leaves."""

    def __init__(self, supervisor: Supervisor, admission: Admission) -> None:
        self._supervisor = supervisor
        self._admission = admission

    async def apply(self, order: Order, files: Held, action: Action, stdin: Path | None) -> Held:
        """The files after `action`."""
        async with self._sandbox(order, files) as (agent, capture):
            async with await agent.start(_command(order, action, stdin=bool(stdin))) as stream:
                feeding = asyncio.create_task(_feed(agent, stream.pid, stdin))
                try:
                    _check(await _follow(stream, order.log), order, "The command")
                finally:
                    feeding.cancel()
            return await capture(False)

    async def files_of(self, order: Order, snapshot: Held) -> Held:
        async with self._sandbox(order, snapshot) as (_, capture):
            return await capture(False)

    async def warm(self, order: Order, files: Held, start: Start | None) -> Held:
        """A snapshot with memory, taken once the start command is ready."""
        async with self._sandbox(order, files) as (agent, capture):
            if start:
                await _start(agent, order, start)
            snapshot = await capture(True)
        try:
            # One that cannot be restored must fail its build, not replace a good one.
            async with self._sandbox(order, snapshot):
                pass
            return snapshot.share()
        finally:
            snapshot.drop()

    @asynccontextmanager
    async def _sandbox(
        self, order: Order, origin: Held
    ) -> AsyncIterator[tuple[Agent, Callable[[bool], Awaitable[Held]]]]:
        caller, supervisor = order.caller, self._supervisor
        sandbox = Sandbox(
            id=new_id(),
            team_id=caller.team.id,
            key_id=caller.key_id,
            template_id=order.template_id,
            alias=None,
            root_template=order.template_id,
            resources=order.resources,
            metadata={},
            env={},
            lifecycle=Lifecycle(),
            network=order.network,
        )
        self._admission.require_key_room(caller, 1)
        self._admission.admit(caller.team, sandbox, self._admission.memory_room(caller.team))
        instance = supervisor.add(sandbox)
        instance.is_build = True
        try:
            with origin.share() as checkpoint:
                async with instance.lock:
                    instance.require_alive()
                    await supervisor.launch(instance, checkpoint, boot_script=False)
            assert instance.guest
            machine, agent = instance.guest
            machine.on_event = lambda event: order.log.say(event, "warn")
            yield agent, lambda memory: supervisor.capture(instance, memory=memory)
        except KeikiError:
            if instance.gone:
                raise StepError(f"The build's sandbox ended: {sandbox.cause}") from None
            raise
        finally:
            await asyncio.shield(supervisor.end(instance, "undelivered", "its build step was over"))


def _command(order: Order, action: Action, *, stdin: bool = False) -> Command:
    context = action.context
    return Command(
        action.argv,
        env=context.env,
        cwd=context.workdir,
        user=context.user,
        stdin=stdin,
        timeout=order.caller.command_timeout(None),
    )


async def _feed(agent: Agent, pid: int, path: Path | None) -> None:
    if path is None:
        return
    with suppress(KeikiError):  # The command has ended, and its exit says why.
        try:
            with path.open("rb") as file:
                while chunk := await asyncio.to_thread(file.read, _INPUT_BYTES):
                    await agent.send_input(pid, chunk)
        except OSError:
            await agent.signal(pid, 9)
        await agent.close_stdin(pid)


async def _follow(stream: ProcessStream, log: BuildLog) -> Exit:
    while isinstance(event := await anext(stream), Output):
        log.output(event.channel, event.data)
    return event


def _check(ending: Exit, order: Order, what: str) -> None:
    tail = order.log.end_command()
    if ending.code == 0:
        return
    if ending.timed_out:
        how = "ran past this key's time limit"
    elif ending.signal:
        how = f"was killed by signal {ending.signal}"
    else:
        how = f"failed with exit status {ending.code}"
    raise StepError(f"{what} {how}" + (tail and f":\n{tail}"))


async def _start(agent: Agent, order: Order, start: Start) -> None:
    if start.command is None:
        await _until_ready(agent, order, start)
        return
    order.log.say(f"Running the start command: {start.command}")
    command = replace(_command(order, shell(start.command, start.context)), timeout=None)
    async with await agent.start(command) as stream:
        running = asyncio.create_task(_follow(stream, order.log))
        waiting = asyncio.create_task(_until_ready(agent, order, start))
        try:
            await asyncio.wait([running, waiting], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                _check(running.result(), order, "The start command")
            if start.ready or not running.done():
                await waiting
        finally:
            running.cancel()
            waiting.cancel()
            await asyncio.gather(running, waiting, return_exceptions=True)
    order.log.end_command()


async def _until_ready(agent: Agent, order: Order, start: Start) -> None:
    if start.ready is None:
        await asyncio.sleep(UNWATCHED_START_SECONDS)
        return
    order.log.say(f"Waiting for the ready command: {start.ready}")
    command = _command(order, shell(start.ready, start.context))
    began, said = time.monotonic(), b""
    try:
        async with asyncio.timeout(READY_SECONDS):
            while (done := await agent.run(command)).exit.code != 0:
                if (text := (done.stdout + done.stderr)[-2000:]) != said:
                    order.log.output("ready", (said := text) + b"\n")
                await asyncio.sleep(min(0.05 + (time.monotonic() - began) / 20, 2))
    except TimeoutError:
        tail = order.log.end_command()
        message = f"The ready command did not succeed in {READY_SECONDS} s"
        raise StepError(message + (tail and f":\n{tail}")) from None
