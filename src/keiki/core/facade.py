"""The core's one entrance. Every method checks the caller's team and policy itself.

IDs are bare: crucible's listener adds and strips `sbx_` and `snap_`. Another team's things are
not found. A cancelled create or fork kills what it made, so listeners must cancel the handler
of a client that has gone. A cancelled kill, pause or resume still finishes.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from keiki.core import limits, metrics, starter, startup, usage_report
from keiki.core.access import Access
from keiki.core.admission import Admission
from keiki.core.agent import Agent
from keiki.core.branching import Diffs, Lineage, Mapper, Replacer
from keiki.core.errors import SnapshotNotFoundError, StateError, TemplateNotFoundError
from keiki.core.events.event import Kind
from keiki.core.events.log import EventLog
from keiki.core.gate import Gate
from keiki.core.held import Held
from keiki.core.idempotency import Idempotency
from keiki.core.ids import new_token, same_secret
from keiki.core.instance import Instance
from keiki.core.journal import Journal
from keiki.core.memory_gauge import MemoryGauge
from keiki.core.mounts import require_copyable
from keiki.core.paging import page_of
from keiki.core.parking import Parking
from keiki.core.policy import Operation, Principal
from keiki.core.records import (
    DEFAULT_TAG,
    CopySpec,
    LogPage,
    LogSource,
    LogStream,
    Page,
    Sample,
    SandboxFilter,
    SandboxSpec,
    Snapshot,
)
from keiki.core.sandbox import Sandbox
from keiki.core.secrets.injector import Injector
from keiki.core.secrets.keeper import Secrets
from keiki.core.secrets.proxy_passwords import ProxyPasswords
from keiki.core.settings import BaseRoot, Settings
from keiki.core.snapshots import Snapshots, Stored, snapshot_of
from keiki.core.states import State
from keiki.core.supervisor import Supervisor
from keiki.core.tasks import Tasks
from keiki.core.templates import Library, Shelf, Workshop
from keiki.core.usage_report import UsageReport
from keiki.core.vault import Vault
from keiki.core.volumes import Volumes
from keiki.engine.interface import Engine
from keiki.errors import (
    ConflictError,
    ForbiddenError,
    InvalidError,
    KeikiError,
    UnauthenticatedError,
)
from keiki.network import Network, PortMapping, socks
from keiki.network.egress import Egress
from keiki.network.guest import OpenSocket
from keiki.network.link import Link
from keiki.network.policy import checked_network
from keiki.store import AccessTables, Database, StateTables
from keiki.store.templates import TemplateTable

MIN_AUTO_RESUME_SECONDS = 300


class Core:
    library: Library
    """Templates and images."""
    volumes: Volumes
    secrets: Secrets
    _proxy_passwords: ProxyPasswords

    def __init__(
        self,
        engine: Engine,
        egress: Egress,
        settings: Settings,
        access: Access,
        journal: Journal,
        tasks: Tasks,
        events: EventLog,
    ) -> None:
        """Use `open`."""
        self.settings = settings
        self.egress = egress
        self.events, self.webhooks = events, events.webhooks
        self._journal = journal
        self._gate = Gate(access, no_auth=settings.no_auth)
        self._engine = engine
        gauge = MemoryGauge(engine, settings.max_memory_mib)
        self._admission = Admission(settings.max_sandboxes, self._resident_mib, gauge)
        self._supervisor = Supervisor(
            engine, egress, settings, self._admission, journal, tasks, events
        )
        self._parking = Parking(self._supervisor, gauge, journal, self._gate.team)
        self._snapshots = Snapshots(journal, tasks)
        self._starter = starter.Starter(self._supervisor, self._admission, journal, self._snapshots)
        self._idempotency = Idempotency()
        self.replacer = Replacer(self._supervisor, self._snapshots, journal, tasks)
        self.diffs = Diffs(engine, self._supervisor, self._snapshots)
        self.lineage = Lineage(engine, self._supervisor, self._snapshots)
        self.mapper = Mapper(self, self._supervisor)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, engine: Engine, data_dir: Path, settings: Settings, base: BaseRoot | None
    ) -> AsyncIterator["Core"]:
        """Lock the data folder, open the engine, and build any `base` that is missing or stale.

        Raises ConflictError if another daemon has the folder. Leaving closes the engine.
        """
        async with AsyncExitStack() as stack:
            stack.enter_context(startup.exclusive(data_dir))
            database = stack.enter_context(closing(Database(data_dir)))
            access = Access(stack.enter_context(closing(AccessTables(database))), data_dir)
            access.ensure_first_key()
            tables, tasks = StateTables(database), Tasks()
            journal = Journal(tables, tasks)
            stack.push_async_callback(journal.close)
            vault = Vault(data_dir / "secrets.key")
            events = EventLog(database, journal, vault, settings, tasks)
            stack.push_async_callback(events.close)
            egress = await stack.enter_async_context(Egress.open(settings.perimeter))
            core = cls(engine, egress, settings, access, journal, tasks, events)
            core.secrets = Secrets(database, vault, tasks)
            core._proxy_passwords = ProxyPasswords(vault)
            egress.unseal_with(core._proxy_passwords.unseal)
            injector = Injector(core.secrets, core._supervisor.instances, settings, data_dir)
            egress.interceptor, egress.interceptor_certificate = (
                injector.serve,
                injector.certificate,
            )
            shelf = stack.enter_context(closing(Shelf(TemplateTable(database))))
            reloaded = startup.reloaded(
                engine, tables, journal, core._supervisor, core._snapshots, shelf.layers
            )
            shelf.restock(await stack.enter_async_context(reloaded))
            core._idempotency.recall(i.sandbox for i in core._supervisor.instances.values())
            stack.push_async_callback(tasks.drain)
            stack.callback(core._snapshots.close)
            stack.push_async_callback(core._supervisor.close)
            if base:
                certificates = settings.trusted_certificates
                await startup.ensure_base(engine, base, core._snapshots, certificates)
            core.volumes = Volumes(
                database, engine.volumes, core._supervisor.instances, core._gate, tasks
            )
            workshop = Workshop(core._supervisor, core._admission)
            core.library = Library(
                engine, shelf, core._snapshots, workshop, data_dir, settings.perimeter.dial
            )
            await stack.enter_async_context(core.library.running())
            stack.callback(tasks.spawn(core._supervisor.keep_sampling()).cancel)
            core._supervisor.on_stop = settings.on_stop
            stack.enter_context(metrics.reporting(engine))
            stack.push_async_callback(core._parking.close)
            stack.callback(tasks.spawn(core._parking.keep_watch(engine)).cancel)
            yield core

    async def prepare_to_stop(self, fate: Literal["keep", "pause", "kill"]) -> int:
        """Set what closing does, and count what runs. Raises if some sandbox cannot be parked."""
        count = sum(i.state is State.RUNNING for i in self._supervisor.visible())
        if fate == "pause":
            await self._parking.park_all()
        self._supervisor.on_stop = fate
        return count

    async def build_interpreter(self) -> None:
        await self.library.build_interpreter(self._gate.operator())

    async def usage(self) -> UsageReport:
        return await usage_report.report(
            self._engine,
            self._supervisor.visible(),
            self._snapshots.all(),
            lambda team_id: self._gate.team(team_id).name,
        )

    async def flush(self) -> None:
        """Call before a reply, so that what it says still holds if the daemon dies."""
        await self._journal.flush()

    # Callers

    def authenticate(self, key: str | None) -> Principal:
        """Call once per request. With `no_auth`, any caller without a known key is let in.

        Raises UnauthenticatedError, ForbiddenError (a banned team) or RateLimitedError.
        """
        return self._gate.authenticate(key)

    def access_token(self, caller: Principal, sandbox: Sandbox) -> str:
        """The caller's token for `enter`. It survives pauses, and carries the key's policy."""
        if caller.key_id not in sandbox.tokens:
            sandbox.tokens[caller.key_id] = new_token()
            instance = self._supervisor.instances.get(sandbox.id)
            if instance:
                self._supervisor.record(instance)
        return sandbox.tokens[caller.key_id]

    async def enter(
        self, sandbox_id: str, token: str | None, operation: Operation
    ) -> tuple[Principal, Sandbox, Agent]:
        """Let in traffic that bears an access token, waking a sandbox that has auto-resume.

        Raises SandboxNotFoundError, StateError (paused), UnauthenticatedError or ForbiddenError.
        """
        instance = self._supervisor.reach(sandbox_id)
        key_id = instance.token_holder(token)
        if key_id is None:
            raise UnauthenticatedError("access token is missing or not valid")
        caller = self._gate.holder(key_id)
        return caller, *await self.agent(caller, sandbox_id, operation)

    async def enter_ports(
        self, sandbox_id: str, traffic_token: str | None
    ) -> tuple[Sandbox, Link, OpenSocket]:
        """Let in traffic for a guest's own servers, waking a sandbox that has auto-resume.

        Raises SandboxNotFoundError, StateError (paused) or ForbiddenError.
        """
        instance = self._supervisor.reach(sandbox_id)
        sandbox = instance.sandbox
        known = traffic_token and same_secret(traffic_token, sandbox.traffic_token)
        if not (sandbox.network.ingress.public or known):
            raise ForbiddenError("the sandbox's traffic access token is missing or not valid")
        wakes = instance.state is not State.RUNNING and sandbox.wakes_on_use
        await self._awake(instance, self._gate.holder(sandbox.key_id) if wakes else None)
        assert instance.link
        return sandbox, instance.link, instance.open_socket

    @contextmanager
    def serving_port(self, sandbox_id: str) -> Iterator[None]:
        """For a request that `enter_ports` has just let in. The sandbox is not idle meanwhile."""
        instance = self._supervisor.reach(sandbox_id)
        instance.port_requests += 1
        try:
            yield
        finally:
            instance.port_requests -= 1
            instance.used_at = time.monotonic()

    def find_token(
        self, matches: Callable[[str], bool], sandbox_id: str | None = None
    ) -> tuple[str, str]:
        """The sandbox ID and access token that signed a URL. Raises UnauthenticatedError."""
        instances = (
            self._supervisor.visible()
            if sandbox_id is None
            else [self._supervisor.reach(sandbox_id)]
        )
        for instance in instances:
            for token in instance.sandbox.tokens.values():
                if matches(token):
                    return instance.sandbox.id, token
        raise UnauthenticatedError("invalid signature")

    async def probe(self, sandbox_id: str, token: str | None = None) -> None:
        """A health check, which needs no token. With a valid one it wakes as `enter` does.

        Raises SandboxNotFoundError, from the moment a kill begins, or StateError (paused).
        """
        instance = self._supervisor.reach(sandbox_id)
        key_id = instance.token_holder(token)
        await self._awake(instance, None if key_id is None else self._gate.holder(key_id))

    # Sandboxes

    async def create(
        self, caller: Principal, spec: SandboxSpec, *, idempotency_key: str | None = None
    ) -> Sandbox:
        """A ready sandbox. Raises TemplateNotFoundError, TeamLimitError or CapacityError.

        A repeated `idempotency_key` gives the first call's sandbox, or ConflictError if the
        spec differs. A busy host port is a ConflictError too.
        """
        caller.require(Operation.CREATE, *([Operation.EXEC] if spec.service else []))
        spec = limits.checked_spec(spec)
        self.secrets.check_rules(caller, spec.network)
        if spec.network.proxy and (not caller.policy or caller.policy.net_full_egress):
            await socks.check(self.settings.perimeter, spec.network.proxy)  # A lookup is egress.
        if idempotency_key is None:
            sandbox_id = await self._create(caller, spec)
        else:
            sandbox_id = await self._idempotency.once(
                caller.team.id, idempotency_key, spec, lambda kept: self._create(caller, spec, kept)
            )
        return self._supervisor.find(sandbox_id, caller.team.id).sandbox

    async def fork(
        self,
        caller: Principal,
        sandbox_id: str,
        *,
        count: int,
        timeout: float | None,
        specs: Sequence[CopySpec] = (),
        on_captured: Callable[[], object] = lambda: None,
    ) -> list[Sandbox | KeikiError]:
        """Copy a running or paused sandbox. Each copy succeeds or fails alone.

        It raises only before any copy exists: StateError while the source is pausing, resuming
        or being killed, CapacityError or EngineError if the capture fails. `specs`, if given,
        has one for each copy.
        """
        caller.require(Operation.FORK)
        limits.check_count(count)
        limits.check_timeout(timeout)
        caller.require_fork_count(count)
        source = self._supervisor.find(sandbox_id, caller.team.id)
        if source.sandbox.parked:
            await source.settle()
        source.require_steady("forked")
        copies = [
            starter.forked(caller, source.sandbox, index, spec)
            for index, spec in enumerate(specs or [CopySpec()] * count)
        ]

        async def capture() -> Held:
            with (held := await self._supervisor.capture(source, memory=True)) as checkpoint:
                require_copyable(checkpoint, copies[0].mounts, "forked")
                on_captured()
                return held.share()

        with metrics.measured("fork"):
            outcomes = await self._starter.start_each(caller, copies, capture, timeout)
        if made := [each.id for each in outcomes if isinstance(each, Sandbox)]:
            self.events.emit(source.sandbox, Kind.CHECKPOINTED, fork_ids=made)
        return outcomes

    async def fork_snapshot(
        self, caller: Principal, reference: str, *, count: int, publish: Sequence[PortMapping] = ()
    ) -> list[Sandbox]:
        """All or nothing. The copies never expire. Checks the request before the snapshot."""
        caller.require(Operation.FORK)
        if publish and count != 1:
            raise InvalidError("publish requires count 1, because host ports are exclusive")
        limits.check_publish(publish)
        limits.check_count(count)
        caller.require_fork_count(count)
        self._admission.require_key_room(caller, count)
        stored = self._stored(caller, reference)
        copies = [
            starter.forked_from_snapshot(caller, stored.snapshot, publish, index)
            for index in range(count)
        ]
        with metrics.measured("fork"):
            await self._starter.start_all(caller, copies, stored.held, None)
        return copies

    def get(self, caller: Principal, sandbox_id: str) -> Sandbox:
        return self._instance(caller, sandbox_id, Operation.READ).sandbox

    def list_sandboxes(
        self,
        caller: Principal,
        where: SandboxFilter | None = None,
        *,
        newest_first: bool = True,
        limit: int | None = None,
        token: str | None = None,
    ) -> Page[Sandbox]:
        caller.require(Operation.READ)
        where = where or SandboxFilter()
        named = {where.template}
        if where.template:
            found = self._snapshots.template(where.template)
            stored = [found] if found else self._snapshots.matching(caller.team, where.template)
            named |= {each.snapshot.id for each in stored}
        sandboxes = (
            sandbox
            for instance in self._supervisor.visible()
            if (sandbox := instance.sandbox).team_id == caller.team.id
            and (not where.states or sandbox.state.listed_as in where.states)
            and (not where.template or sandbox.template_id in named or sandbox.alias in named)
            and (where.started_after is None or sandbox.started_at >= where.started_after)
            and where.metadata.items() <= sandbox.metadata.items()
        )
        return page_of(
            sandboxes,
            lambda s: (s.started_at, s.id),
            newest_first=newest_first,
            limit=limit,
            token=token,
        )

    async def agent(
        self, caller: Principal, sandbox_id: str, operation: Operation
    ) -> tuple[Sandbox, Agent]:
        """`enter` for a caller with a key. Clamp commands with `caller.command_timeout`."""
        instance = self._instance(caller, sandbox_id, operation)
        return instance.sandbox, await self._awake(instance, caller)

    async def kill(self, caller: Principal, sandbox_id: str) -> None:
        instance = self._instance(caller, sandbox_id, Operation.DELETE)
        await asyncio.shield(self._supervisor.end(instance, "killed", "it was killed by request"))

    def set_timeout(
        self, caller: Principal, sandbox_id: str, timeout: float, *, extend_only: bool = False
    ) -> None:
        """Expire `timeout` seconds from now. Raises StateError if it is paused."""
        limits.check_timeout(timeout)
        instance = self._instance(caller, sandbox_id, Operation.CREATE)
        if instance.state is not State.RUNNING and not instance.sandbox.parked:
            raise StateError(sandbox_id, "given a timeout", instance.state)
        if not instance.expires_before(when := time.time() + timeout):
            if extend_only:
                return
            caller.require(Operation.DELETE)
        self._supervisor.expire_at(instance, when)
        self.events.timeout_changed(instance.sandbox)

    async def set_network(self, caller: Principal, sandbox_id: str, network: Network) -> None:
        """Replace its egress policy, and cut what that forbids. Raises StateError if paused."""
        instance = self._instance(caller, sandbox_id, Operation.CREATE)
        sandbox = instance.sandbox
        network = caller.settle_network(checked_network(network))
        network = replace(network, ingress=sandbox.network.ingress)
        caller.require_sandbox(sandbox.root_template, sandbox.resources, network)
        self.secrets.check_rules(caller, network)
        if network.proxy:
            await socks.check(self.settings.perimeter, network.proxy)
        await (self._awake(instance, caller) if sandbox.parked else instance.settle())
        network = self._proxy_passwords.seal(network, sandbox.network.proxy)
        await asyncio.shield(self._supervisor.set_network(instance, network))

    async def set_paused_retention(
        self, caller: Principal, sandbox_id: str, seconds: float | None
    ) -> None:
        """For a paused sandbox the clock starts again now."""
        limits.check_retention(seconds)
        instance = self._instance(caller, sandbox_id, Operation.DELETE)
        await instance.settle()
        sandbox = instance.sandbox
        sandbox.lifecycle = replace(sandbox.lifecycle, paused_retention=seconds)
        if instance.state is State.PAUSED:
            self._supervisor.restart_retention(instance)
        self._supervisor.record(instance)
        await self._journal.commit()

    async def pause(self, caller: Principal, sandbox_id: str, *, memory: bool = True) -> None:
        """Return once it is stored and holds no process. Raises StateError unless running."""
        instance = self._instance(caller, sandbox_id, Operation.SNAPSHOT)
        if instance.sandbox.parked:
            await (instance.settle() if memory else self._awake(instance, caller))
        if instance.sandbox.parked:
            self._supervisor.keep_paused(instance, automatic=False)
            await self._journal.commit()
        else:
            await asyncio.shield(self._supervisor.pause(instance, memory=memory))

    async def resume(self, caller: Principal, sandbox_id: str) -> Sandbox:
        """Wake it with the time it had left. Raises StateError unless paused."""
        instance = self._instance(caller, sandbox_id, Operation.CREATE)
        if instance.sandbox.parked:
            await self._awake(instance, caller)
        else:
            time_left = instance.sandbox.time_left
            await asyncio.shield(self._supervisor.resume(instance, caller.team, time_left))
        return instance.sandbox

    async def connect(
        self, caller: Principal, sandbox_id: str, *, timeout: float, memory: bool = True
    ) -> tuple[Sandbox, bool]:
        """Resume it or extend its life, and say whether it was resumed.

        Without `memory`, a paused sandbox boots afresh from its files.
        """
        limits.check_timeout(timeout)
        instance = self._instance(caller, sandbox_id, Operation.EXEC)
        await instance.settle()
        if was_parked := instance.sandbox.parked is not None:
            try:
                await self._awake(instance, caller)
            except ConflictError:  # A volume has changed under its processes.
                if memory or not (instance.state is State.PAUSED and instance.sandbox.parked):
                    raise
                caller.require(Operation.CREATE)
                self._supervisor.keep_paused(instance, automatic=False)
        if instance.state is State.PAUSED:
            caller.require(Operation.CREATE)
            await asyncio.shield(
                self._supervisor.resume(instance, caller.team, timeout, memory=memory)
            )
            return instance.sandbox, True
        if instance.expires_before(when := time.time() + timeout):
            self._supervisor.expire_at(instance, when)
            self.events.timeout_changed(instance.sandbox)
        return instance.sandbox, was_parked

    async def samples(
        self,
        caller: Principal,
        sandbox_id: str,
        *,
        start: float | None = None,
        end: float | None = None,
    ) -> list[Sample]:
        """Oldest first. A running sandbox always has at least one."""
        instance = self._instance(caller, sandbox_id, Operation.READ)
        if not instance.samples:
            await instance.take_sample()
        return instance.samples.between(start, end)

    # Logs

    def log(
        self, sandbox: Sandbox, source: LogSource, stream: LogStream, text: str | bytes
    ) -> None:
        """Append to the sandbox's durable log. Cheap at any volume: only the tail is kept."""
        if instance := self._supervisor.instances.get(sandbox.id):
            data = text.encode(errors="replace") if isinstance(text, str) else text
            instance.log.append(source, stream, data)

    async def logs(
        self,
        caller: Principal,
        sandbox_id: str,
        *,
        offset: int | None = 0,
        source: LogSource | None = None,
        start: float | None = None,
        end: float | None = None,
        limit: int = 5000,
        newest_first: bool = False,
    ) -> LogPage:
        """Read from a byte `offset`; None is the last 64 KiB. Logs outlive their sandbox."""
        caller.require(Operation.READ)
        if limit < 0 or (offset or 0) < 0:
            raise InvalidError("A log's offset and limit must not be negative")
        team_id = caller.team.id
        log = self._supervisor.history.find(sandbox_id, team_id)
        log = log or self._supervisor.find(sandbox_id, team_id).log
        return await log.read(offset, source, start, end, limit, newest_first)

    # Snapshots and templates

    async def snapshot(
        self,
        caller: Principal,
        sandbox_id: str,
        *,
        name: str | None = None,
        memory: bool = True,
        ttl: float | None = None,
    ) -> Snapshot:
        """Return once it is stored. `name` is `[team/]name[:tag]` and replaces its last holder.

        A paused sandbox gives what its pause kept. It is deleted after `ttl` seconds.
        """
        caller.require(Operation.SNAPSHOT)
        team = caller.team
        name, tag = self._snapshots.checked_name(team, name) if name else (None, DEFAULT_TAG)
        if name and self.library.catalog.find(team, name):
            raise ConflictError(f"{name!r} already names a template")
        if name and self._snapshots.find(team, f"{name}:{tag}"):
            caller.require(Operation.DELETE)
        source = self._supervisor.find(sandbox_id, team.id)
        if source.sandbox.parked:
            await (source.settle() if memory else self._awake(source, caller))
        source.require_steady("snapshotted")
        if source.saved and source.saved.checkpoint.has_memory and not memory:
            raise StateError(sandbox_id, "snapshotted without memory", source.state)
        self._admission.require_memory(team, self._admission.memory_room(team), 0)
        with metrics.measured("snapshot"):
            held = await self._supervisor.capture(source, memory=memory)
            with held as checkpoint:
                require_copyable(checkpoint, (), "snapshotted")
                await checkpoint.store()
                snapshot = snapshot_of(source.sandbox, name, tag, checkpoint.has_memory)
                snapshot = replace(snapshot, expires_at=ttl and snapshot.created_at + ttl)
                await self._snapshots.add(Stored(snapshot, held.share()))
        source.log.event(f"snapshot {snapshot.reference} taken")
        self.events.emit(source.sandbox, Kind.CHECKPOINTED, snapshot_id=snapshot.id)
        return snapshot

    def get_snapshot(self, caller: Principal, reference: str) -> Snapshot:
        """`reference` is `<id>[:default]` or `[team/]name[:tag]`."""
        caller.require(Operation.READ)
        return self._stored(caller, reference).snapshot

    def list_snapshots(
        self,
        caller: Principal,
        *,
        source_id: str | None = None,
        name: str | None = None,
        limit: int | None = None,
        token: str | None = None,
    ) -> Page[Snapshot]:
        """Newest first. A `name` with no tag matches every tag."""
        caller.require(Operation.READ)
        team = caller.team
        stored = self._snapshots.matching(team, name) if name else self._snapshots.of_team(team.id)
        snapshots = (s.snapshot for s in stored if source_id in (None, s.snapshot.source_id))
        return page_of(
            snapshots, lambda s: (s.created_at, s.id), newest_first=True, limit=limit, token=token
        )

    async def delete_snapshot(self, caller: Principal, reference: str) -> None:
        """Its descendants go on. A name with no tag deletes every tag."""
        caller.require(Operation.DELETE)
        if not (doomed := self._snapshots.matching(caller.team, reference)):
            raise SnapshotNotFoundError(f"Snapshot {reference!r} was not found")
        await self._snapshots.delete(doomed)

    def templates(self, caller: Principal) -> list[Snapshot]:
        """The templates that every team has. Their IDs are crucible's profiles."""
        caller.require(Operation.READ)
        return [stored.snapshot for stored in self._snapshots.of_team(None)]

    def _instance(self, caller: Principal, sandbox_id: str, operation: Operation) -> Instance:
        caller.require(operation)
        instance = self._supervisor.find(sandbox_id, caller.team.id)
        instance.require_alive()
        return instance

    def _stored(self, caller: Principal, reference: str) -> Stored:
        if stored := self._snapshots.find(caller.team, reference):
            return stored
        raise SnapshotNotFoundError(f"Snapshot {reference!r} was not found")

    async def _create(
        self, caller: Principal, spec: SandboxSpec, idempotency: tuple[str, str] | None = None
    ) -> str:
        spec = replace(spec, network=self._proxy_passwords.seal(spec.network))
        if spec.mounts:
            spec = replace(spec, mounts=await self.volumes.resolve(caller, spec.mounts))
        name = spec.template
        snapshot = self._snapshots.find(caller.team, name)
        stored = self._snapshots.template(name) or snapshot or await self.library.find(caller, name)
        if stored is None:
            raise TemplateNotFoundError(f"Template {name!r} was not found")
        if stored is not snapshot:
            stored.held.checkpoint.is_template = True
        sandbox = starter.created(caller, stored.snapshot, spec)
        sandbox.idempotency = idempotency
        limits.check_env(sandbox.env)
        caller.require_sandbox(sandbox.root_template, sandbox.resources, sandbox.network)
        self.volumes.require_free(sandbox.mounts)
        with metrics.measured("create"):
            await self._starter.start_all(
                caller, [sandbox], stored.held, spec.timeout, spec.service
            )
        return sandbox.id

    async def _awake(self, instance: Instance, caller: Principal | None) -> Agent:
        sandbox = instance.sandbox
        may_wake = caller and sandbox.lifecycle.auto_resume and not caller.team.blocked
        instance.used_at = time.monotonic()
        while instance.state is not State.RUNNING:
            await instance.settle()
            if instance.state is State.PAUSED and sandbox.parked and caller:
                await self._parking.wake(instance, caller.team)
            elif instance.state is State.PAUSED:
                if not (caller and may_wake and sandbox.paused_with_memory):
                    raise StateError(sandbox.id, "used", State.PAUSED)
                timeout = sandbox.lifetime
                timeout = None if timeout is None else max(timeout, MIN_AUTO_RESUME_SECONDS)
                await asyncio.shield(self._supervisor.resume(instance, caller.team, timeout))
        assert instance.guest
        return instance.guest[1]

    def _resident_mib(self, team_id: str) -> int:
        held = {stored.held for stored in self._snapshots.of_team(team_id)}
        held |= self.library.held_for(team_id)
        for instance in self._supervisor.instances.values():
            if instance.saved and instance.sandbox.team_id == team_id:
                held.add(instance.saved)
        return sum(each.checkpoint.resident_bytes for each in held) >> 20
