"""Create and both forks: N sandboxes from one checkpoint, delivered together."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import replace

from keiki.core import limits
from keiki.core.admission import Admission
from keiki.core.agent import ServiceSpec
from keiki.core.held import Held
from keiki.core.ids import new_id, new_token
from keiki.core.instance import Instance
from keiki.core.journal import Journal
from keiki.core.mounts import inherited
from keiki.core.policy import Principal
from keiki.core.records import CopySpec, Lifecycle, SandboxSpec, Snapshot
from keiki.core.sandbox import Sandbox
from keiki.core.supervisor import Supervisor
from keiki.engine.interface import Checkpoint
from keiki.errors import EngineError, KeikiError
from keiki.network import PortMapping

logger = logging.getLogger(__name__)


def created(caller: Principal, snapshot: Snapshot, spec: SandboxSpec) -> Sandbox:
    """The record for a create. A template shrinks to a scoped key's size unless one is asked."""
    size = snapshot.resources
    cpus, memory_mib = size.cpus, size.memory_mib
    if caller.policy and snapshot.team_id is None:
        cpus = min(cpus, caller.policy.max_vcpus or cpus)
        memory_mib = min(memory_mib, caller.policy.max_memory_mib or memory_mib)
    return replace(
        forked_from_snapshot(caller, snapshot, spec.publish),
        resources=replace(
            size,
            cpus=spec.cpus or cpus,
            memory_mib=spec.memory_mib or memory_mib,
            disk_mib=max(size.disk_mib, spec.min_disk_mib),
        ),
        metadata=dict(spec.metadata),
        env={**snapshot.env, **spec.env},
        lifecycle=spec.lifecycle,
        network=caller.settle_network(spec.network),
        mounts=spec.mounts,
        profile=spec.profile,
    )


def forked_from_snapshot(
    caller: Principal, snapshot: Snapshot, publish: Sequence[PortMapping], index: int = 0
) -> Sandbox:
    template = snapshot.team_id is None
    return Sandbox(
        id=new_id(),
        team_id=caller.team.id,
        key_id=caller.key_id,
        template_id=snapshot.id,
        alias=snapshot.name,
        root_template=snapshot.root_template,
        resources=snapshot.resources,
        metadata={},
        env=snapshot.env,
        lifecycle=Lifecycle(),
        network=snapshot.network,
        user=snapshot.user,
        workdir=snapshot.workdir,
        published=tuple(publish),
        parent_id=None if template else snapshot.source_id,
        source_snapshot_id=None if template else snapshot.id,
        ancestors=() if template else (snapshot.id, *snapshot.ancestors),
        index=index,
        generation=0 if template else snapshot.generation + 1,
    )


def forked(caller: Principal, source: Sandbox, index: int, spec: CopySpec) -> Sandbox:
    env, metadata = source.env, source.metadata
    if spec.env:
        limits.check_env(env := {**env, **spec.env})
    if spec.metadata:
        limits.check_metadata(metadata := {**metadata, **spec.metadata})
    return Sandbox(
        id=new_id(),
        team_id=caller.team.id,
        key_id=caller.key_id,
        template_id=source.template_id,
        alias=source.alias,
        root_template=source.root_template,
        resources=source.resources,
        metadata=metadata,
        env=env,
        lifecycle=source.lifecycle,
        network=source.network if spec.egress else source.network.without_egress(),
        mounts=inherited(source.mounts),
        user=source.user,
        workdir=source.workdir,
        parent_id=source.id,
        ancestors=(source.id, *source.ancestors),
        index=index,
        generation=source.generation + 1,
    )


class Starter:
    """Until the reply, new sandboxes are STARTING, and nobody can see or reach them."""

    def __init__(
        self,
        supervisor: Supervisor,
        admission: Admission,
        journal: Journal,
        snapshot_ids: Container[str],
    ) -> None:
        self._snapshot_ids = snapshot_ids
        self._journal = journal
        self._supervisor = supervisor
        self._admission = admission

    async def start_each(
        self,
        caller: Principal,
        sandboxes: Sequence[Sandbox],
        capture: Callable[[], Awaitable[Held]],
        timeout: float | None,
    ) -> list[Sandbox | KeikiError]:
        """Each succeeds or fails alone. `capture` is not called if none has room."""
        failures = self._admit(caller, sandboxes)
        instances = [self._supervisor.add(s) for s in sandboxes if s not in failures]
        try:
            if instances:
                with await capture() as checkpoint:
                    launches = [self._launch_or_fail(i, checkpoint, failures) for i in instances]
                    await asyncio.gather(*launches, return_exceptions=True)
        except BaseException as error:
            self._abandon(instances, error)
            raise
        for instance in instances:
            if instance.gone:
                cause = EngineError(f"The copy ended as it started: {instance.sandbox.cause}")
                failures[instance.sandbox] = instance.refusal or failures.get(
                    instance.sandbox, cause
                )
            else:
                self._deliver(instance, timeout)
        await self._write_down(instances)
        return [failures.get(sandbox, sandbox) for sandbox in sandboxes]

    async def start_all(
        self,
        caller: Principal,
        sandboxes: Sequence[Sandbox],
        held: Held,
        timeout: float | None,
        service: ServiceSpec | None = None,
    ) -> None:
        """All succeed, or none is left."""
        if failures := self._admit(caller, sandboxes):
            for sandbox in sandboxes:
                self._admission.leave(sandbox)
            raise next(iter(failures.values()))
        instances = [self._supervisor.add(sandbox) for sandbox in sandboxes]
        try:
            with held.share() as checkpoint:
                await self._launch_all(instances, checkpoint, service)
        except BaseException as error:
            endings = self._abandon(instances, error)
            if isinstance(error, Exception):
                await asyncio.wait(endings)  # So that a retry finds their places free.
            raise
        for instance in instances:
            self._deliver(instance, timeout)
        await self._write_down(instances)

    async def _write_down(self, instances: list[Instance]) -> None:
        """In one transaction, so that a crash keeps all of them or none."""
        try:
            await self._journal.flush()
        except asyncio.CancelledError as error:
            self._abandon(instances, error)
            raise

    def _admit(self, caller: Principal, sandboxes: Sequence[Sandbox]) -> dict[Sandbox, KeikiError]:
        self._admission.require_key_room(caller, len(sandboxes))
        room = self._admission.memory_room(caller.team)
        failures = {}
        for sandbox in sandboxes:
            try:
                self._admission.admit(caller.team, sandbox, room)
            except KeikiError as error:
                failures[sandbox] = error
        return failures

    async def _launch(
        self, instance: Instance, checkpoint: Checkpoint, service: ServiceSpec | None = None
    ) -> None:
        async with instance.lock:
            instance.require_alive()
            await self._supervisor.launch(instance, checkpoint)
        if service and instance.guest:
            agent = instance.guest[1]
            await agent.configure_service(service)
            await agent.start_service()

    async def _launch_or_fail(
        self, instance: Instance, checkpoint: Checkpoint, failures: dict[Sandbox, KeikiError]
    ) -> None:
        try:
            await self._launch(instance, checkpoint)
        except Exception as error:
            if not isinstance(error, KeikiError):
                logger.exception("A copy failed to start")
                error = EngineError(f"The copy failed to start: {error}")
            failures[instance.sandbox] = error
            await asyncio.wait(self._abandon([instance], error))

    async def _launch_all(
        self, instances: list[Instance], checkpoint: Checkpoint, service: ServiceSpec | None
    ) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for instance in instances:
                    group.create_task(self._launch(instance, checkpoint, service))
        except ExceptionGroup as errors:
            error = next((i.refusal for i in instances if i.refusal), errors.exceptions[0])
            raise error from error.__cause__
        for instance in instances:
            if instance.gone:
                cause = f"The sandbox ended as it started: {instance.sandbox.cause}"
                raise instance.refusal or EngineError(cause)

    def _abandon(self, instances: list[Instance], error: BaseException) -> list[asyncio.Task[None]]:
        failed = isinstance(error, Exception)
        cause = f"it did not start: {error}" if failed else "its caller left before the reply"
        return [self._supervisor.end(instance, "undelivered", cause) for instance in instances]

    def _deliver(self, instance: Instance, timeout: float | None) -> None:
        sandbox = instance.sandbox
        sandbox.created_at = time.time()
        sandbox.ancestors = tuple(
            each
            for each in sandbox.ancestors
            if each in self._supervisor.instances or each in self._snapshot_ids
        )
        sandbox.tokens[sandbox.key_id] = new_token()  # Now, which saves the reply a second write.
        if sandbox.parent_id and not sandbox.source_snapshot_id:
            event = f"forked from sandbox {sandbox.parent_id}"
        else:
            event = f"created from {sandbox.alias or sandbox.template_id}"
        self._supervisor.begin_running(instance, timeout, event)
