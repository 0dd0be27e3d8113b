"""Map: a fork for each task, which gets its files and runs its command."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from keiki.core import limits
from keiki.core.agent import Agent, Command, Completed
from keiki.core.instance import Instance
from keiki.core.policy import Operation, Principal
from keiki.core.records import CopySpec
from keiki.core.sandbox import Sandbox
from keiki.core.supervisor import Supervisor
from keiki.errors import KeikiError

Keep = Literal["all", "none", "first"]

_SETUP_SECONDS = 300
"""For a copy's files and its report, besides its command. So a crash leaves no copy for long."""


@dataclass(frozen=True)
class Task:
    copy: CopySpec
    files: Mapping[str, bytes]
    command: Command
    """It has a timeout."""


@dataclass(frozen=True)
class TaskResult:
    index: int
    outcome: Completed | KeikiError | None
    """None if it was cancelled."""
    kept: Sandbox | None = None


class _Sandboxes(Protocol):
    async def fork(
        self,
        caller: Principal,
        sandbox_id: str,
        *,
        count: int,
        timeout: float | None,
        specs: Sequence[CopySpec],
    ) -> list[Sandbox | KeikiError]: ...

    async def agent(
        self, caller: Principal, sandbox_id: str, operation: Operation
    ) -> tuple[Sandbox, Agent]: ...


class Mapper:
    def __init__(self, sandboxes: _Sandboxes, supervisor: Supervisor) -> None:
        self._sandboxes = sandboxes
        self._supervisor = supervisor

    @asynccontextmanager
    async def run(
        self, caller: Principal, sandbox_id: str, tasks: Sequence[Task], keep: Keep, timeout: float
    ) -> AsyncIterator["Results"]:
        """Entering raises as a fork does. Leaving kills each copy that was not given as kept."""
        caller.require(Operation.FORK, Operation.EXEC)
        limits.check_timeout(timeout)
        longest = max(task.command.timeout or 0 for task in tasks)
        copies = await self._sandboxes.fork(
            caller,
            sandbox_id,
            count=len(tasks),
            timeout=min(longest + _SETUP_SECONDS, limits.MAX_TIMEOUT_SECONDS),
            specs=[task.copy for task in tasks],
        )
        results = Results(self._supervisor, keep, timeout)
        for task, copy in zip(tasks, copies, strict=True):
            work = asyncio.create_task(self._perform(caller, copy, task))
            results.add(work, copy if isinstance(copy, Sandbox) else None)
        try:
            yield results
        finally:
            await results.close()

    async def _perform(
        self, caller: Principal, copy: Sandbox | KeikiError, task: Task
    ) -> Completed | KeikiError:
        if isinstance(copy, KeikiError):
            return copy
        command = replace(task.command, timeout=caller.command_timeout(task.command.timeout))
        try:
            _, agent = await self._sandboxes.agent(caller, copy.id, Operation.EXEC)
            for path, content in task.files.items():
                await agent.write_file(path, content, user=command.user)
            return await agent.run(command)
        except KeikiError as error:
            return error


class Results:
    """One for each task, as they finish."""

    def __init__(self, supervisor: Supervisor, keep: Keep, timeout: float) -> None:
        self._supervisor = supervisor
        self._keep = keep
        self._timeout = timeout
        self._unreported: dict[int, tuple[asyncio.Task[Completed | KeikiError], Sandbox | None]]
        self._unreported = {}
        self._finished: asyncio.Queue[int] = asyncio.Queue()
        self._endings: list[asyncio.Task[None]] = []

    def __bool__(self) -> bool:
        """Whether any is still to come."""
        return bool(self._unreported)

    def add(self, work: asyncio.Task[Completed | KeikiError], copy: Sandbox | None) -> None:
        index = len(self._unreported)
        self._unreported[index] = work, copy
        work.add_done_callback(lambda _: self._finished.put_nowait(index))

    async def next(self) -> TaskResult:
        """Cancelling this loses nothing."""
        index = await self._finished.get()
        work, copy = self._unreported[index]
        outcome = None if work.cancelled() else work.result()
        del self._unreported[index]
        instance = self._living(copy)
        if instance and isinstance(outcome, Completed):
            won = self._keep == "first" and outcome.exit.code == 0
            if won:
                self._drop_the_rest()
            if won or self._keep == "all":
                self._supervisor.expire_at(instance, time.time() + self._timeout)
                return TaskResult(index, outcome, copy)
        self._drop(copy)
        return TaskResult(index, outcome)

    async def close(self) -> None:
        self._drop_the_rest()
        if self._endings:
            await asyncio.wait(self._endings)

    def _drop_the_rest(self) -> None:
        for work, copy in self._unreported.values():
            if copy:  # One that never started has its error to report.
                work.cancel()
                self._drop(copy)

    def _drop(self, copy: Sandbox | None) -> None:
        if instance := self._living(copy):
            self._endings.append(self._supervisor.end(instance, "killed", "map did not keep it"))

    def _living(self, copy: Sandbox | None) -> Instance | None:
        instance = self._supervisor.instances.get(copy.id) if copy else None
        return instance if instance and not instance.gone else None
