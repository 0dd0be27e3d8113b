"""Owns every sandbox, and moves each through its states.

A method changes the state before it first waits, so racing calls see the change. The slow part
then runs in a task that no caller can cancel, under the instance's lock.
"""

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from keiki.core import metrics
from keiki.core.admission import Admission
from keiki.core.agent import Agent, AgentError, Identity
from keiki.core.errors import SandboxNotFoundError, StateError
from keiki.core.events.event import Kind
from keiki.core.events.log import EventLog
from keiki.core.guest import capture_guest, kill_guest, run_boot_script, start_guest, stop_guest
from keiki.core.held import Held
from keiki.core.history import History, Log
from keiki.core.instance import Instance
from keiki.core.journal import Journal
from keiki.core.policy import Team
from keiki.core.records import Network
from keiki.core.sandbox import Sandbox
from keiki.core.settings import Settings
from keiki.core.states import Event, State
from keiki.core.tasks import Tasks
from keiki.engine.interface import Checkpoint, Engine, Machine
from keiki.errors import KeikiError
from keiki.network import PublishedPorts
from keiki.network.egress import Egress
from keiki.network.link import Link

AUTO_PAUSE_ATTEMPTS = 3
AUTO_PAUSE_RETRY_SECONDS = 20
_SERVICE_LOG_PACE_SECONDS = 0.05


class Supervisor:
    def __init__(
        self,
        engine: Engine,
        egress: Egress,
        settings: Settings,
        admission: Admission,
        journal: Journal,
        tasks: Tasks,
        events: EventLog,
    ) -> None:
        self._engine = engine
        self._egress = egress
        self._settings = settings
        self._admission = admission
        self._journal = journal
        self._tasks = tasks
        self.on_stop = "keep"
        """Until the core is up, so that a start that fails harms nothing."""
        self.events = events
        self.history = History(journal)
        self.instances: dict[str, Instance] = {}

    def find(self, sandbox_id: str, team_id: str) -> Instance:
        """A sandbox that its caller has been given, even if it is being killed."""
        instance = self.instances.get(sandbox_id)
        if not instance or instance.sandbox.team_id != team_id or instance.state is State.STARTING:
            raise self.history.not_found(sandbox_id, team_id)
        return instance

    def reach(self, sandbox_id: str) -> Instance:
        """For a caller whose team is not known yet, and who therefore learns no cause."""
        instance = self.instances.get(sandbox_id)
        if not instance or instance.gone or instance.state is State.STARTING:
            raise SandboxNotFoundError(sandbox_id)
        return instance

    def visible(self) -> Iterable[Instance]:
        return (i for i in self.instances.values() if not i.gone and i.state is not State.STARTING)

    def add(self, sandbox: Sandbox, log_end: int = 0) -> Instance:
        instance = Instance(sandbox, Log(self._journal, sandbox.id, sandbox.team_id, log_end))
        self.instances[sandbox.id] = instance
        if sandbox.first_tree:
            self._engine.trees.hold(sandbox.first_tree)
        self._admission.alive_by_key[sandbox.key_id] += 1
        return instance

    def record(self, instance: Instance) -> None:
        """Note a change for the next write."""
        if not instance.gone:
            saved = instance.saved
            self._journal.put_sandbox(instance.sandbox, saved.checkpoint.id if saved else None)

    # Starting

    async def launch(
        self,
        instance: Instance,
        checkpoint: Checkpoint,
        env: Mapping[str, str] | None = None,
        *,
        boot_script: bool = True,
    ) -> None:
        """A failure leaves the instance the guest that it had. `env` replaces the sandbox's."""
        sandbox = instance.sandbox
        if sandbox.published and not instance.ports:
            instance.ports = PublishedPorts(
                sandbox.published, self._settings.publish_host, instance.open_socket
            )
        link = self._egress.link(sandbox.id, sandbox.network, instance.log.event)
        identity = self._identity(instance)
        if env is not None:
            identity = replace(identity, env=replace(sandbox, env=env).guest_env)

        def note_arrival(machine: Machine) -> None:
            instance.arriving = machine

        try:
            machine, agent = instance.guest = await start_guest(
                self._engine,
                checkpoint,
                sandbox.resources,
                identity,
                instance.log,
                link.wire,
                sandbox.mounts,
                instance.waiting_agent,
                note_arrival,
            )
        except BaseException:
            link.close()
            raise
        finally:
            instance.arriving = None
            if instance.waiting_agent and not instance.waiting_agent.is_suspended:
                instance.waiting_agent = None
        sandbox.trace, instance.link = machine.trace, link
        if checkpoint.may_have_connections:
            self._tasks.spawn(self._probe(machine, link))
        instance.samples.restart()
        if not sandbox.first_tree:
            sandbox.first_tree = checkpoint.tree
            self._engine.trees.hold(checkpoint.tree)
        self._admission.started(sandbox)
        self._start_watching(instance, machine, link)
        if boot_script and not checkpoint.has_memory:
            await run_boot_script(agent)

    def adopt(self, instance: Instance, machine: Machine) -> None:
        """Take back a sandbox that an earlier daemon left running."""
        sandbox = instance.sandbox
        agent = Agent(machine.connect_agent, instance.log, machine.oom_kills)
        instance.guest = machine, agent
        link = instance.link = self._egress.link(sandbox.id, sandbox.network, instance.log.event)
        sandbox.parked = None
        self._admission.enter(sandbox)
        self._start_watching(instance, machine, link)
        self.expire_at(instance, sandbox.end_at)
        instance.log.event("adopted after a restart of the server")
        if sandbox.published:
            try:
                instance.ports = PublishedPorts(
                    sandbox.published, self._settings.publish_host, instance.open_socket
                )
            except KeikiError as error:
                instance.log.event(error.message)

        async def reattach() -> None:
            async with instance.lock:
                try:
                    await machine.rewire(link.rewire)
                except (KeikiError, OSError) as error:
                    instance.log.event(f"it has no network: {error}")
            await agent.adopt(self._identity(instance))
            self.follow_service(instance)

        self._tasks.spawn(reattach())

    async def _probe(self, machine: Machine, link: Link) -> None:
        with suppress(OSError):  # It has ended.
            await machine.rewire(link.probe)

    def _start_watching(self, instance: Instance, machine: Machine, link: Link) -> None:
        machine.on_event = instance.log.event
        instance.watcher = self._tasks.spawn(self._watch(instance, machine, link))

    async def set_network(self, instance: Instance, network: Network) -> None:
        async with instance.lock:
            instance.require_alive()
            if not (instance.guest and instance.link):
                raise StateError(instance.sandbox.id, "given a network policy", instance.state)
            agent, before = instance.guest[1], instance.sandbox.network
            await instance.link.update(network)
            instance.sandbox.network = network
            instance.log.event("network policy replaced")
            self.events.network_changed(instance.sandbox)
            self.record(instance)
        await self._journal.commit()
        if self._trusted(network) != self._trusted(before):
            await agent.trust(self._trusted(network))

    def _trusted(self, network: Network) -> str:
        intercepting = self._egress.interceptor_certificate() if network.rules else ""
        return self._settings.trusted_certificates + intercepting

    def _identity(self, instance: Instance) -> Identity:
        return replace(instance.identity(), certificates=self._trusted(instance.sandbox.network))

    def begin_running(self, instance: Instance, timeout: float | None, event: str) -> None:
        sandbox = instance.sandbox
        kind = Kind.CREATED if sandbox.state is State.STARTING else Kind.RESUMED
        instance.advance(Event.DONE)
        if not sandbox.parked:
            sandbox.started_at, sandbox.lifetime = time.time(), timeout
            sandbox.end_at = None if timeout is None else sandbox.started_at + timeout
        sandbox.delete_at = sandbox.time_left = sandbox.parked = None
        instance.used_at = time.monotonic()
        self.expire_at(instance, sandbox.end_at)
        instance.log.event(event)
        self.events.emit(sandbox, kind)
        self.follow_service(instance)

    def follow_service(self, instance: Instance) -> None:
        if instance.guest and instance.followed is not (agent := instance.guest[1]):
            instance.followed = agent
            self._tasks.spawn(self._log_service(instance, agent))

    async def _watch(self, instance: Instance, machine: Machine, link: Link) -> None:
        cause = await machine.wait()
        link.close()
        if instance.state in (State.PAUSING, State.RESUMING):
            async with instance.lock:  # A pause ends the machine on purpose.
                pass
        if instance.guest and instance.guest[0] is machine:
            self.end(instance, "died", cause)

    async def _log_service(self, instance: Instance, agent: Agent) -> None:
        sandbox = instance.sandbox
        with suppress(KeikiError):  # Closing the agent ends this.
            first_seq = await agent.wait_for_service()
            if sandbox.service_log_seq is None:
                sandbox.service_log_seq = first_seq
            while True:
                logs = await agent.service_logs(sandbox.service_log_seq, 1 << 20, wait=True)
                for record in logs.records:
                    instance.log.append("service", record.channel, record.data)
                sandbox.service_log_seq = logs.next_seq
                self.record(instance)
                await asyncio.sleep(_SERVICE_LOG_PACE_SECONDS)

    # Timers

    async def keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(self._settings.sample_seconds)
            for instance in list(self.instances.values()):
                await instance.take_sample()
                await asyncio.sleep(0)

    def expire_at(self, instance: Instance, when: float | None) -> None:
        instance.sandbox.end_at = when
        instance.set_timer(when, self._expire)
        self.record(instance)

    def delete_at(self, instance: Instance, when: float | None) -> None:
        if instance.sandbox.parked:
            instance.set_timer(instance.sandbox.end_at, self._expire)
        else:
            instance.sandbox.delete_at = when
            instance.set_timer(when, self._end_retention)

    def restart_retention(self, instance: Instance) -> None:
        seconds = instance.sandbox.lifecycle.paused_retention
        self.delete_at(instance, None if seconds is None else time.time() + seconds)

    def _expire(self, instance: Instance) -> None:
        lifecycle = instance.sandbox.lifecycle
        if lifecycle.on_timeout == "kill":
            self.end(instance, "expired", "its timeout ran out")
        elif instance.sandbox.parked:
            if instance.state is State.PAUSED:  # Otherwise the timer is about to be set again.
                self.keep_paused(instance, automatic=True)
        else:
            # The last attempt settles for the files.
            last = instance.failed_auto_pauses == AUTO_PAUSE_ATTEMPTS - 1
            self.pause(instance, memory=lifecycle.pause_memory and not last, automatic=True)

    def _end_retention(self, instance: Instance) -> None:
        self.end(instance, "expired", "it stayed paused for longer than its retention")

    # Capturing

    async def capture(self, instance: Instance, *, memory: bool) -> Held:
        """A share of a checkpoint taken after this call. All who queue share the next one."""
        if memory not in instance.queued_captures:
            instance.queued_captures[memory] = []
            self._tasks.spawn(self._capture_for_queue(instance, memory))
        waiter: asyncio.Future[Held] = asyncio.get_running_loop().create_future()
        instance.queued_captures[memory].append(waiter)
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():
                waiter.result().drop()
            raise

    async def _capture_for_queue(self, instance: Instance, memory: bool) -> None:
        async with instance.lock:
            waiters = instance.queued_captures.pop(memory)
            if all(waiter.done() for waiter in waiters):
                return
            try:
                held = await self._capture_now(instance, memory)
            except Exception as error:
                instance.log.event(f"capture failed: {error}")
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_exception(instance.not_found() if instance.gone else error)
                return
            with held:
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(held.share())

    async def _capture_now(self, instance: Instance, memory: bool) -> Held:
        instance.require_alive()
        if instance.saved:
            return instance.saved.share()
        assert instance.guest
        return Held(await capture_guest(*instance.guest, memory=memory))

    # Pausing and resuming

    def pause(
        self,
        instance: Instance,
        *,
        memory: bool,
        automatic: bool = False,
        keep_locks_on: Collection[str] = (),
    ) -> asyncio.Task[None]:
        instance.advance(Event.PAUSE)
        instance.clear_timer()
        instance.transition = self._tasks.spawn(
            self._pause(instance, memory, automatic, keep_locks_on)
        )
        return instance.transition

    async def _pause(
        self, instance: Instance, memory: bool, automatic: bool, keep_locks_on: Collection[str]
    ) -> None:
        with metrics.measured("pause"):
            async with instance.lock:
                try:
                    await self._stop(instance, memory, keep_locks_on)
                except Exception as error:
                    instance.require_alive()
                    self._run_on(instance, error, automatic)
                    raise
                instance.require_alive()
                self.finish_pause(instance, memory=memory, automatic=automatic)
            await self._journal.commit()

    def finish_pause(self, instance: Instance, *, memory: bool, automatic: bool) -> None:
        sandbox = instance.sandbox
        instance.advance(Event.DONE)
        instance.failed_auto_pauses = 0
        sandbox.paused_with_memory = memory
        self._admission.leave(sandbox)
        if sandbox.parked:
            self.expire_at(instance, sandbox.end_at)
        else:
            self.keep_paused(instance, automatic=automatic)
        instance.log.event("paused" if memory else "paused, keeping files only")
        self.events.paused(sandbox)

    def keep_paused(self, instance: Instance, *, automatic: bool) -> None:
        """Stop its clock. One that was parked is now paused as its owner would have it."""
        sandbox, now = instance.sandbox, time.time()
        if automatic or sandbox.end_at is None:
            sandbox.time_left = sandbox.lifetime if automatic else None
        else:
            sandbox.time_left = max(sandbox.end_at - now, 0)
        sandbox.end_at, sandbox.parked = now, None
        instance.end_waiting_calls(_paused(sandbox))
        self.restart_retention(instance)
        self.record(instance)

    async def _stop(self, instance: Instance, memory: bool, keep_locks_on: Collection[str]) -> None:
        instance.require_alive()
        assert instance.guest
        machine, agent = instance.guest
        error = None if instance.sandbox.parked else _paused(instance.sandbox)
        saved = await stop_guest(machine, agent, error, memory=memory, keep_locks_on=keep_locks_on)
        instance.saved = Held(saved)
        instance.guest, instance.waiting_agent = None, None if error else agent
        if instance.ports:
            instance.ports.disconnect()

    def _run_on(self, instance: Instance, error: Exception, automatic: bool) -> None:
        instance.advance(Event.FAILED)
        instance.sandbox.parked = None
        instance.log.event(f"pause failed: {error}")
        instance.failed_auto_pauses += automatic
        if instance.failed_auto_pauses == AUTO_PAUSE_ATTEMPTS:
            self.end(instance, "expired", f"its timeout ran out and it could not pause: {error}")
        elif automatic:
            self.expire_at(instance, time.time() + AUTO_PAUSE_RETRY_SECONDS)
        else:
            self.expire_at(instance, instance.sandbox.end_at)

    def resume(
        self, instance: Instance, team: Team, timeout: float | None, *, memory: bool = True
    ) -> asyncio.Task[None]:
        instance.require_event(Event.RESUME)
        self._admission.admit(team, instance.sandbox, self._admission.memory_room(team))
        instance.advance(Event.RESUME)
        instance.clear_timer()
        instance.transition = self._tasks.spawn(self._resume(instance, timeout, memory))
        return instance.transition

    async def _resume(self, instance: Instance, timeout: float | None, memory: bool) -> None:
        with metrics.measured("resume"):
            async with instance.lock:
                saved = instance.saved
                assert saved
                try:
                    instance.require_alive()
                    if memory:
                        await self.launch(instance, saved.checkpoint)
                    else:
                        with Held(await self._engine.files_of(saved.checkpoint)) as files:
                            await self.launch(instance, files)
                except Exception as error:
                    instance.require_alive()
                    self._stay_paused(instance, error)
                    raise
                instance.require_alive()
                instance.saved = None
                if not (memory and saved.checkpoint.has_memory):
                    instance.sandbox.service_log_seq = None
                self.begin_running(instance, timeout, "resumed")
            # Until this is written, a crash brings the sandbox back as it was paused.
            with saved, suppress(KeikiError):
                await self._journal.commit()

    def _stay_paused(self, instance: Instance, error: Exception) -> None:
        instance.advance(Event.FAILED)
        instance.log.event(f"resume failed: {error}")
        self._admission.leave(instance.sandbox)
        self.delete_at(instance, instance.sandbox.delete_at)

    # Ending

    def end(self, instance: Instance, reason: str, cause: str) -> asyncio.Task[None]:
        """The sandbox is gone to all callers at once; the task frees what it held."""
        if not instance.gone:
            self.events.ending(instance.sandbox, reason, cause)
            instance.advance(Event.KILL)
            instance.sandbox.cause = cause
            instance.clear_timer()
            metrics.ENDED[reason].inc()
            self.history.close_log(instance.log, cause)
            if instance.guest:
                instance.guest[1].close(instance.not_found())
            instance.end_waiting_calls(instance.not_found())
            if instance.ports:
                instance.ports.close()
            instance.transition = self._tasks.spawn(self._free(instance, reason))
        assert instance.transition
        return instance.transition

    async def _free(self, instance: Instance, reason: str) -> None:
        sandbox = instance.sandbox
        try:
            if reason == "promoted":  # Until this is written, a crash must find it alive.
                await self._journal.flush()
            with metrics.measured("kill"):
                if guest := instance.guest:
                    await guest[0].kill()  # Cuts short a capture that holds the lock.
                if instance.arriving:  # And a start, which may be held for lack of memory.
                    await instance.arriving.kill()
                async with instance.lock:
                    if instance.guest and instance.guest is not guest:
                        await kill_guest(*instance.guest, instance.not_found())
                if instance.saved:
                    with instance.saved:
                        await self._journal.commit()
        finally:
            instance.guest = instance.saved = None
            instance.advance(Event.DONE)
            del self.instances[sandbox.id]
            if sandbox.first_tree:
                self._engine.trees.drop(sandbox.first_tree)
            self._admission.leave(sandbox)
            self._admission.alive_by_key[sandbox.key_id] -= 1

    async def close(self) -> None:
        """End what runs, or leave it to the next daemon. What is paused stays in the store."""
        for instance in self.instances.values():
            instance.clear_timer()
        while busy := [
            instance.settle()
            for instance in self.instances.values()
            if instance.state in (State.PAUSING, State.RESUMING)
        ]:
            await asyncio.gather(*busy, return_exceptions=True)
        for instance in list(self.instances.values()):
            if instance.state is State.RUNNING and self.on_stop != "kill":
                async with instance.lock:  # Lets a capture finish.
                    self._leave_running(instance)
            if instance.state is State.PAUSED or instance.left:
                instance.clear_timer()
                instance.end_waiting_calls(AgentError("The server is stopping"))
                metrics.SANDBOXES[instance.state].dec()
                if instance.ports:
                    instance.ports.close()
            else:
                self.end(instance, "lost", "the server stopped while it was running")

    def _leave_running(self, instance: Instance) -> None:
        if instance.state is State.RUNNING and instance.guest and instance.watcher:
            instance.left = True
            instance.watcher.cancel()
            instance.guest[0].leave()
            instance.guest[1].close(AgentError("The server is stopping"))


def _paused(sandbox: Sandbox) -> StateError:
    return StateError(sandbox.id, "used", State.PAUSED)
