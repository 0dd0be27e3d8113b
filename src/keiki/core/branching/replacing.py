"""Rollback and promote: a sandbox gets another checkpoint's memory and files, under its own ID.

The new machine starts while the old one still runs, so a failure changes nothing. One write then
names the new machine, and only after it does anything end. Whichever machines the store does not
name are killed by the next daemon, so a crash leaves the state before that write or after it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from keiki.core import metrics
from keiki.core.errors import SnapshotNotFoundError
from keiki.core.events.event import Kind
from keiki.core.guest import capture_guest, kill_guest
from keiki.core.held import Held
from keiki.core.instance import Instance
from keiki.core.journal import Journal
from keiki.core.policy import Operation, Principal
from keiki.core.sandbox import Sandbox
from keiki.core.snapshots import Snapshots
from keiki.core.supervisor import Supervisor
from keiki.core.tasks import Tasks
from keiki.engine.interface import Resources
from keiki.errors import CapacityError, ConflictError, KeikiError


class Replacer:
    """A cancelled call still finishes."""

    def __init__(
        self, supervisor: Supervisor, snapshots: Snapshots, journal: Journal, tasks: Tasks
    ) -> None:
        self._supervisor = supervisor
        self._snapshots = snapshots
        self._journal = journal
        self._tasks = tasks

    async def rollback(self, caller: Principal, sandbox_id: str, reference: str) -> None:
        caller.require(Operation.FORK, Operation.DELETE)
        instance = self._supervisor.find(sandbox_id, caller.team.id)
        instance.require_alive()
        if not (stored := self._snapshots.find(caller.team, reference)):
            raise SnapshotNotFoundError(f"Snapshot {reference!r} was not found")
        sandbox, snapshot, held = instance.sandbox, stored.snapshot, stored.held
        _require_fit(sandbox, snapshot.root_template, snapshot.resources, "snapshot")
        caller.require_sandbox(sandbox.root_template, sandbox.resources, sandbox.network)

        def announce() -> None:
            instance.log.event(f"rolled back to snapshot {snapshot.reference}")
            self._supervisor.events.emit(sandbox, Kind.UPDATED, rolled_back_to=snapshot.id)

        async def work() -> None:
            with held, metrics.measured("rollback"):
                async with _alone(instance):
                    if instance.saved:  # A restore would have checked it.
                        await held.checkpoint.verify()
                    await self._replace(instance, held, sandbox.env, "was rolled back", announce)

        held.share()
        await self._tasks.finish(work())

    async def promote(self, caller: Principal, sandbox_id: str) -> Sandbox:
        """Returns the parent."""
        caller.require(Operation.FORK, Operation.DELETE)
        fork = self._supervisor.find(sandbox_id, caller.team.id)
        fork.require_alive()
        if not (parent_id := fork.sandbox.parent_id):
            raise ConflictError(f"Sandbox '{sandbox_id}' is not a fork, so it has no parent")
        parent = self._supervisor.instances.get(parent_id)
        if not parent or parent.gone:
            raise _orphaned(sandbox_id, parent_id)
        sandbox = parent.sandbox
        _require_fit(sandbox, fork.sandbox.root_template, fork.sandbox.resources, "fork")
        caller.require_sandbox(sandbox.root_template, sandbox.resources, sandbox.network)
        try:
            await self._tasks.finish(self._promote(fork, parent))
        except KeikiError:
            fork.require_alive()
            if parent.gone:
                raise _orphaned(sandbox_id, parent_id) from None
            raise
        return sandbox

    async def _promote(self, fork: Instance, parent: Instance) -> None:
        supervisor, fork_id = self._supervisor, fork.sandbox.id

        def hand_over() -> None:
            for other in supervisor.instances.values():
                if other.sandbox.parent_id == fork_id:
                    other.sandbox.parent_id = parent.sandbox.id
                    if other.sandbox.created_at:  # Otherwise it is recorded once it has started.
                        supervisor.record(other)
            parent.log.event(f"took over its fork {fork_id}")
            supervisor.events.emit(parent.sandbox, Kind.UPDATED, promoted_from=fork_id)
            supervisor.end(fork, "promoted", f"it was promoted to {parent.sandbox.id}")

        with metrics.measured("promote"):
            # An ancestor's lock always comes before a descendant's.
            async with _alone(parent), _alone(fork), self._stopped(fork) as held:
                if parent.saved:
                    await held.checkpoint.store()
                env = fork.sandbox.env
                try:
                    await self._replace(parent, held, env, "was replaced by a fork", hand_over)
                except ConflictError as error:
                    # The fork's own processes stay until the end, and with them their locks.
                    ties = [hold for hold in held.checkpoint.holds if not hold.shareable]
                    if not (ties and fork.guest):
                        raise
                    uses = ", ".join(f"{hold.path!r} is {hold.use}" for hold in ties[:3])
                    raise ConflictError(
                        f"Sandbox '{fork_id}' cannot hand over a volume while it runs: {uses}",
                        hint="Pause it, and then promote it.",
                    ) from error
        assert fork.transition
        await asyncio.wait([fork.transition])

    @asynccontextmanager
    async def _stopped(self, instance: Instance) -> AsyncIterator[Held]:
        """Its state. It neither runs nor answers meanwhile, since that work would be lost."""
        async with AsyncExitStack() as stack:
            if instance.saved:
                stack.enter_context(held := instance.saved.share())
            else:
                assert instance.guest
                machine, agent = instance.guest
                machine.release()
                await stack.enter_async_context(agent.detached())
                stack.enter_context(held := Held(await capture_guest(machine, agent, memory=True)))
                release = machine.hold()
                stack.callback(lambda: instance.gone or release())
            yield held

    async def _replace(
        self,
        instance: Instance,
        held: Held,
        env: Mapping[str, str],
        fate: str,
        alongside: Callable[[], None],
    ) -> None:
        """What `alongside` changes goes into the same write."""
        sandbox, old_guest, old_saved = instance.sandbox, instance.guest, instance.saved
        interruption = ConflictError(f"Sandbox '{sandbox.id}' {fate}")
        try:
            if old_guest:
                await self._supervisor.launch(instance, held.checkpoint, env)
        finally:
            if instance.gone and old_guest:  # Its kill may have found only the new machine.
                await kill_guest(*old_guest, instance.not_found())
            instance.require_alive()
        sandbox.env, sandbox.service_log_seq = env, None
        if old_guest:
            old_guest[1].close(interruption)
            if instance.ports:
                instance.ports.disconnect()
            self._supervisor.follow_service(instance)
        else:
            instance.end_waiting_calls(interruption)
            instance.saved = held.share()
            sandbox.paused_with_memory = held.checkpoint.has_memory
        self._supervisor.record(instance)
        alongside()
        if old_guest:
            await self._journal.flush()
            await old_guest[0].kill()
        elif old_saved:
            # If the store fails, the write is tried again, and the old row needs its checkpoint.
            with suppress(KeikiError):
                await self._journal.commit()
                old_saved.drop()


@asynccontextmanager
async def _alone(instance: Instance) -> AsyncIterator[None]:
    async with instance.lock:
        instance.require_alive()
        if instance.left:
            raise CapacityError("The server is stopping")
        yield


def _orphaned(fork_id: str, parent_id: str) -> ConflictError:
    return ConflictError(f"The parent of sandbox '{fork_id}', '{parent_id}', has ended")


def _require_fit(sandbox: Sandbox, template: str, size: Resources, what: str) -> None:
    if template != sandbox.root_template:
        raise ConflictError(
            f"The {what} descends from template {template!r}, "
            f"and sandbox '{sandbox.id}' from {sandbox.root_template!r}"
        )
    own = sandbox.resources
    if size.memory_mib > own.memory_mib or size.disk_mib > own.disk_mib:
        raise ConflictError(
            f"The {what} has {size.memory_mib} MiB of memory and {size.disk_mib} MiB of disk, "
            f"and sandbox '{sandbox.id}' only {own.memory_mib} and {own.disk_mib}"
        )
