"""A sandbox's record together with everything that it holds while it exists."""

import asyncio
import errno
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from keiki.core import metrics
from keiki.core.agent import Agent, Identity
from keiki.core.errors import SandboxNotFoundError, StateError
from keiki.core.held import Held
from keiki.core.history import Log
from keiki.core.ids import same_secret
from keiki.core.samples import Samples
from keiki.core.sandbox import Sandbox
from keiki.core.states import TRANSITIONS, Event, State
from keiki.engine.interface import Machine
from keiki.errors import KeikiError
from keiki.network import PublishedPorts
from keiki.network.link import Link

_REFUSED = {Event.PAUSE: "paused", Event.RESUME: "resumed"}


class Instance:
    def __init__(self, sandbox: Sandbox, log: Log) -> None:
        self.sandbox = sandbox
        self.log = log
        self.samples = Samples(sandbox.resources.cpus)
        self.guest: tuple[Machine, Agent] | None = None
        self.arriving: Machine | None = None
        """Its next machine, which runs already, and whose agent has yet to answer."""
        self.is_build = False
        self.refusal: KeikiError | None = None
        """Why it was ended before its caller got it."""
        self.saved: Held | None = None
        """What a pause kept."""
        self.waiting_agent: Agent | None = None
        """While it is parked, holds the calls and streams that go on when it wakes."""
        self.parked_at = 0.0
        self.followed: Agent | None = None
        """The agent whose service's output goes to the log."""
        self.ports: PublishedPorts | None = None
        self.link: Link | None = None
        self.lock = asyncio.Lock()
        """Held to capture the machine, or to replace it."""
        self.queued_captures: dict[bool, list[asyncio.Future[Held]]] = {}
        """Who waits for the next capture, with memory and without."""
        self.transition: asyncio.Task[None] | None = None
        """The latest pause, resume or kill."""
        self.watcher: asyncio.Task[None] | None = None
        """Waits for the machine's end."""
        self.used_at = time.monotonic()
        self.port_requests = 0
        """Open now, to the guest's own servers."""
        self.left = False
        """It runs on, for the next daemon to adopt."""
        self.failed_auto_pauses = 0
        self._timer: asyncio.TimerHandle | None = None
        metrics.SANDBOXES[sandbox.state].inc()

    @property
    def state(self) -> State:
        return self.sandbox.state

    @property
    def gone(self) -> bool:
        return self.sandbox.cause is not None

    @property
    def has_clients(self) -> bool:
        own_calls = self.sandbox.service_log_seq is not None  # One follows its service's log.
        agent = self.guest[1] if self.guest else self.waiting_agent
        return bool(self.ports or self.port_requests or (agent and agent.open_calls > own_calls))

    def end_waiting_calls(self, error: KeikiError) -> None:
        if self.waiting_agent:
            self.waiting_agent.close(error)
        self.waiting_agent = None

    def not_found(self) -> SandboxNotFoundError:
        return SandboxNotFoundError(self.sandbox.id, self.sandbox.cause)

    def require_alive(self) -> None:
        if self.gone:
            raise self.not_found()

    def require_steady(self, action: str) -> None:
        if self.state not in (State.RUNNING, State.PAUSED):
            raise StateError(self.sandbox.id, action, self.state)

    def expires_before(self, when: float) -> bool:
        return self.sandbox.end_at is not None and self.sandbox.end_at < when

    def token_holder(self, token: str | None) -> str | None:
        """The ID of the key that was given this token."""
        for key_id, known in self.sandbox.tokens.items():
            if token and same_secret(token, known):
                return key_id
        return None

    def require_event(self, event: Event) -> State:
        if (state := TRANSITIONS.get((self.state, event))) is None:
            raise StateError(self.sandbox.id, _REFUSED.get(event, "changed"), self.state)
        return state

    def advance(self, event: Event) -> None:
        """The only place where a state changes."""
        state = self.require_event(event)
        metrics.SANDBOXES[self.state].dec()
        self.sandbox.state = state
        if state is not State.ENDED:
            metrics.SANDBOXES[state].inc()

    async def settle(self) -> None:
        """Wait out any pause or resume."""
        while self.transition and self.state in (State.PAUSING, State.RESUMING):
            await asyncio.wait([self.transition])
        self.require_alive()

    def set_timer(self, when: float | None, callback: Callable[["Instance"], None]) -> None:
        """Replace the one timer, which is for expiry while running and retention while paused."""
        self.clear_timer()
        if when is not None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(when - time.time(), callback, self)

    def clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def open_socket(self, family: socket.AddressFamily, kind: socket.SocketKind) -> socket.socket:
        if self.guest is None or self.gone:
            raise OSError(errno.EHOSTDOWN, "The sandbox is not running")
        return self.guest[0].open_socket(family, kind)

    async def take_sample(self) -> None:
        if self.guest and self.state is State.RUNNING:
            with suppress(OSError, KeikiError):  # The machine may end meanwhile.
                self.samples.add(await self.guest[0].usage())

    def identity(self) -> Identity:
        sandbox = self.sandbox
        return Identity(
            sandbox_id=sandbox.id,
            hostname=sandbox.id,
            fork_id=f"sbx_{sandbox.id}",
            env=sandbox.guest_env,
            user=sandbox.user,
            workdir=sandbox.workdir,
            forked_from=sandbox.parent_id,
            snapshot_id=sandbox.source_snapshot_id,
            index=sandbox.index,
            generation=sandbox.generation,
        )
