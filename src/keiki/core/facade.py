"""The core's one entrance. Every method checks the caller's team and policy itself.

IDs are bare: crucible's listener adds and strips `sbx_` and `snap_`. Another team's things are
not found. A cancelled create or fork kills what it made, so listeners must cancel the handler
of a client that has gone. A cancelled kill, pause or resume still finishes.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from keiki.core.agent import Agent
from keiki.core.policy import Operation, Principal
from keiki.core.records import (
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
from keiki.core.settings import BaseRoot, Settings
from keiki.engine.interface import Engine
from keiki.errors import KeikiError
from keiki.network import PortMapping


def read_first_key(data_dir: Path) -> str:
    """The key made on first start. Raises NotFoundError if there is none."""
    raise NotImplementedError


class Core:
    settings: Settings

    @classmethod
    @asynccontextmanager
    async def open(
        cls, engine: Engine, data_dir: Path, settings: Settings, base: BaseRoot
    ) -> AsyncIterator["Core"]:
        """Lock the data folder, open the engine, and build `base` if it is missing or stale.

        Raises ConflictError if another daemon has the folder. Leaving closes the engine.
        """
        raise NotImplementedError
        yield

    # Callers

    def authenticate(self, key: str | None) -> Principal:
        """Call once per request. With `no_auth`, any caller without a known key is let in.

        Raises UnauthenticatedError, ForbiddenError (a banned team) or RateLimitedError.
        """
        raise NotImplementedError

    def access_token(self, caller: Principal, sandbox: Sandbox) -> str:
        """The caller's token for `enter`. It survives pauses, and carries the key's policy."""
        raise NotImplementedError

    async def enter(
        self, sandbox_id: str, token: str | None, operation: Operation
    ) -> tuple[Principal, Sandbox, Agent]:
        """Let in traffic that bears an access token, waking a sandbox that has auto-resume.

        Raises SandboxNotFoundError, StateError (paused), UnauthenticatedError or ForbiddenError.
        """
        raise NotImplementedError

    def find_token(
        self, matches: Callable[[str], bool], sandbox_id: str | None = None
    ) -> tuple[str, str]:
        """The sandbox ID and access token that signed a URL. Raises UnauthenticatedError."""
        raise NotImplementedError

    async def probe(self, sandbox_id: str, token: str | None = None) -> None:
        """A health check, which needs no token. With a valid one it wakes as `enter` does.

        Raises SandboxNotFoundError, from the moment a kill begins, or StateError (paused).
        """
        raise NotImplementedError

    # Sandboxes

    async def create(
        self, caller: Principal, spec: SandboxSpec, *, idempotency_key: str | None = None
    ) -> Sandbox:
        """A ready sandbox. Raises TemplateNotFoundError, TeamLimitError or CapacityError.

        A repeated `idempotency_key` gives the first call's sandbox, or ConflictError if the
        spec differs. A busy host port is a ConflictError too.
        """
        raise NotImplementedError

    async def fork(
        self,
        caller: Principal,
        sandbox_id: str,
        *,
        count: int,
        timeout: float | None,
    ) -> list[Sandbox | KeikiError]:
        """Copy a running or paused sandbox. Each copy succeeds or fails alone.

        It raises only before any copy exists: StateError while the source is pausing, resuming
        or being killed, CapacityError or EngineError if the capture fails.
        """
        raise NotImplementedError

    async def fork_snapshot(
        self, caller: Principal, reference: str, *, count: int, publish: Sequence[PortMapping] = ()
    ) -> list[Sandbox]:
        """All or nothing. The copies never expire. Checks the request before the snapshot."""
        raise NotImplementedError

    def get(self, caller: Principal, sandbox_id: str) -> Sandbox:
        raise NotImplementedError

    def list_sandboxes(
        self,
        caller: Principal,
        where: SandboxFilter | None = None,
        *,
        newest_first: bool = True,
        limit: int | None = None,
        token: str | None = None,
    ) -> Page[Sandbox]:
        raise NotImplementedError

    async def agent(
        self, caller: Principal, sandbox_id: str, operation: Operation
    ) -> tuple[Sandbox, Agent]:
        """`enter` for a caller with a key. Clamp commands with `caller.command_timeout`."""
        raise NotImplementedError

    async def kill(self, caller: Principal, sandbox_id: str) -> None:
        raise NotImplementedError

    def set_timeout(
        self, caller: Principal, sandbox_id: str, timeout: float, *, extend_only: bool = False
    ) -> None:
        """Expire `timeout` seconds from now. Raises StateError if it is paused."""
        raise NotImplementedError

    async def set_paused_retention(
        self, caller: Principal, sandbox_id: str, seconds: float | None
    ) -> None:
        """For a paused sandbox the clock starts again now."""
        raise NotImplementedError

    async def pause(self, caller: Principal, sandbox_id: str, *, memory: bool = True) -> None:
        """Return once it is stored and holds no process. Raises StateError unless running."""
        raise NotImplementedError

    async def resume(self, caller: Principal, sandbox_id: str) -> Sandbox:
        """Wake it with the time it had left. Raises StateError unless paused."""
        raise NotImplementedError

    async def connect(
        self, caller: Principal, sandbox_id: str, *, timeout: float, memory: bool = True
    ) -> tuple[Sandbox, bool]:
        """Resume it or extend its life, and say whether it was resumed.

        Without `memory`, a paused sandbox boots afresh from its files.
        """
        raise NotImplementedError

    async def samples(
        self,
        caller: Principal,
        sandbox_id: str,
        *,
        start: float | None = None,
        end: float | None = None,
    ) -> list[Sample]:
        """Oldest first. A running sandbox always has at least one."""
        raise NotImplementedError

    # Logs

    def log(
        self, sandbox: Sandbox, source: LogSource, stream: LogStream, text: str | bytes
    ) -> None:
        """Append to the sandbox's durable log. Cheap at any volume: only the tail is kept."""
        raise NotImplementedError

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
        raise NotImplementedError

    # Snapshots and templates

    async def snapshot(
        self, caller: Principal, sandbox_id: str, *, name: str | None = None, memory: bool = True
    ) -> Snapshot:
        """Return once it is stored. `name` is `[team/]name[:tag]` and replaces its last holder.

        A paused sandbox gives what its pause kept.
        """
        raise NotImplementedError

    def get_snapshot(self, caller: Principal, reference: str) -> Snapshot:
        """`reference` is `<id>[:default]` or `[team/]name[:tag]`."""
        raise NotImplementedError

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
        raise NotImplementedError

    async def delete_snapshot(self, caller: Principal, reference: str) -> None:
        """Its descendants go on. A name with no tag deletes every tag."""
        raise NotImplementedError

    def templates(self, caller: Principal) -> list[Snapshot]:
        """The templates that every team has. Their IDs are crucible's profiles."""
        raise NotImplementedError
