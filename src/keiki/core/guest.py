"""Starting and capturing a machine together with its agent."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from keiki.core import metrics
from keiki.core.agent import (
    Agent,
    AgentError,
    AgentTimeoutError,
    Command,
    Identity,
    Observer,
    Output,
)
from keiki.engine.interface import Checkpoint, Engine, Machine, Resources, Wiring
from keiki.engine.volumes import Mount
from keiki.errors import KeikiError

_READY_SECONDS = 60
_BOOT_SCRIPT_SECONDS = 20


async def start_guest(
    engine: Engine,
    checkpoint: Checkpoint,
    resources: Resources,
    identity: Identity,
    observer: Observer | None = None,
    wiring: Wiring | None = None,
    mounts: Sequence[Mount] = (),
    suspended: Agent | None = None,
    on_running: Callable[[Machine], None] = lambda _: None,
) -> tuple[Machine, Agent]:
    """The one path of create, fork and resume. It gives a ready guest or leaves nothing.

    `suspended` is the agent that `stop_guest` left waiting for this checkpoint.
    """
    with metrics.measured("start"):
        machine = await engine.start(checkpoint, resources, wiring, mounts)
        on_running(machine)
        if agent := suspended:
            agent.resume(machine.connect_agent, machine.oom_kills)
        else:
            agent = Agent(machine.connect_agent, observer, machine.oom_kills)
        try:
            machine.set_hostname(identity.hostname)
            try:
                async with asyncio.timeout(_READY_SECONDS):
                    await agent.adopt(identity)
            except TimeoutError:
                raise AgentTimeoutError(f"The agent was not ready in {_READY_SECONDS} s") from None
        except BaseException:
            await kill_guest(machine, agent, AgentError("The sandbox did not start"))
            raise
    return machine, agent


async def run_boot_script(agent: Agent) -> None:
    """A guest may have none. One that is slow runs on, and its output is in the sandbox's log."""
    with suppress(KeikiError, TimeoutError):
        async with (
            asyncio.timeout(_BOOT_SCRIPT_SECONDS),
            await agent.start(Command(["/etc/rc.local"], cwd="/", user="root")) as stream,
        ):
            while isinstance(await anext(stream), Output):
                pass


async def kill_guest(machine: Machine, agent: Agent, error: KeikiError) -> None:
    agent.close(error)
    await machine.kill()


async def capture_guest(machine: Machine, agent: Agent, *, memory: bool) -> Checkpoint:
    with metrics.measured("capture"):
        machine.release()
        async with agent.detached():
            return await machine.capture(memory=memory)


async def stop_guest(
    machine: Machine,
    agent: Agent,
    error: KeikiError | None,
    *,
    memory: bool,
    keep_locks_on: Collection[str] = (),
) -> Checkpoint:
    """A stored checkpoint. If this fails, the guest runs on.

    The agent's callers get `error`. With none, they wait until it is resumed or closed.
    """
    with metrics.measured("capture"):
        was_held = machine.release()
        async with agent.detached():
            if was_held:  # It ran only for its agent to answer, since it may be filling memory.
                machine.hold()
            try:
                checkpoint = await machine.capture(
                    memory=memory, stop=True, keep_locks_on=keep_locks_on
                )
            finally:
                machine.release()
            if error:
                agent.close(error)
            else:
                agent.suspend()
    return checkpoint
