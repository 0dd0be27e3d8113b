"""Writes behind the in-memory state, in batches and off the event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pydantic import TypeAdapter

from keiki.core.records import Snapshot
from keiki.core.sandbox import Sandbox
from keiki.core.states import State
from keiki.core.tasks import Tasks
from keiki.errors import HostError
from keiki.store import Batch, Row, StateTables

T = TypeVar("T")
logger = logging.getLogger(__name__)

LOG_BYTES = 1024 * 1024
"""How much of each sandbox's log is kept."""
_DELAY_SECONDS = 0.25
_MAX_UNWRITTEN_EVENTS = 10_000

SANDBOX_JSON = TypeAdapter(Sandbox)
SNAPSHOT_JSON = TypeAdapter(Snapshot)


class Journal:
    def __init__(self, tables: StateTables, tasks: Tasks) -> None:
        self.on_events_written: Callable[[Sequence[Row]], None] = lambda _: None
        self._tables = tables
        self._tasks = tasks
        self._thread = ThreadPoolExecutor(1, "keiki-store")
        self._writing = asyncio.Lock()
        self._writing_sandboxes = False
        self._unsynced: dict[str, Row | None] = {}
        """The latest change that may not be on the disk yet."""
        self._batch = Batch()
        self._logs: dict[str, deque[Row]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def put_sandbox(self, sandbox: Sandbox, checkpoint_id: str | None = None) -> None:
        """With a checkpoint it is paused, and otherwise it is found by its `trace`."""
        state = State.PAUSED if checkpoint_id else State.RUNNING
        record = SANDBOX_JSON.dump_json(sandbox).decode()
        self._put_sandbox(sandbox.id, sandbox.team_id, state, None, checkpoint_id, record)

    def put_ended(self, sandbox_id: str, team_id: str, cause: str) -> None:
        self._put_sandbox(sandbox_id, team_id, State.ENDED, cause, None, None)

    def forget_sandbox(self, sandbox_id: str) -> None:
        self._batch.sandboxes[sandbox_id] = None
        self._schedule()

    def put_snapshot(self, snapshot: Snapshot, checkpoint_id: str, built_from: str | None) -> None:
        self._batch.snapshots[snapshot.id] = {
            "id": snapshot.id,
            "checkpoint_id": checkpoint_id,
            "built_from": built_from,
            "record": SNAPSHOT_JSON.dump_json(snapshot).decode(),
        }
        self._schedule()

    def forget_snapshot(self, snapshot_id: str) -> None:
        self._batch.snapshots[snapshot_id] = None
        self._schedule()

    def put_event(self, row: Row) -> None:
        """It is written in one transaction with the change that it tells of."""
        self._batch.events.append(row)
        self._schedule()

    def put_log(self, row: Row) -> None:
        """A flood is cut to its tail here, before it costs a write."""
        rows = self._logs.setdefault(row["sandbox_id"], deque())
        rows.append(row)
        while rows[0]["position"] <= row["position"] - LOG_BYTES:
            rows.popleft()
        self._schedule()

    async def commit(self) -> None:
        """Return once all changes so far would survive a host crash. Raises HostError."""
        self._batch.durable = True
        await self._tasks.finish(self._write())

    async def flush(self) -> None:
        """Return once all changes to sandboxes would survive the daemon. It waits for no disk."""
        if self._batch.sandboxes or self._batch.events or self._writing_sandboxes:
            await self._tasks.finish(self._write_or_warn(with_logs=False))

    async def read_log(self, sandbox_id: str, after: int) -> Sequence[Row]:
        if sandbox_id in self._logs:
            await self._tasks.finish(self._write_or_warn())
        return await self._in_thread(lambda: self._tables.read_log(sandbox_id, after))

    async def close(self) -> None:
        self._batch.durable = True
        await self._write_or_warn()
        if self._timer:
            self._timer.cancel()
        self._thread.shutdown()

    def _put_sandbox(
        self,
        sandbox_id: str,
        team_id: str,
        state: State,
        cause: str | None,
        checkpoint_id: str | None,
        record: str | None,
    ) -> None:
        self._batch.sandboxes[sandbox_id] = {
            "id": sandbox_id,
            "team_id": team_id,
            "state": state.value,
            "changed_at": time.time(),
            "cause": cause,
            "checkpoint_id": checkpoint_id,
            "record": record,
        }
        self._schedule()

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._tasks.spawn(self._write_or_warn())

    async def _write_or_warn(self, *, with_logs: bool = True) -> None:
        try:
            await self._write(with_logs=with_logs)
        except HostError as error:
            logger.warning("%s", error)

    async def _write(self, *, with_logs: bool = True) -> None:
        async with self._writing:
            batch, self._batch = self._batch, Batch()
            logs, self._logs = (self._logs, {}) if with_logs else ({}, self._logs)
            if batch.durable:  # An empty transaction would not sync the earlier ones.
                batch.sandboxes = self._unsynced | batch.sandboxes
            for sandbox_id, rows in logs.items():
                batch.logs += rows
                if (floor := rows[-1]["position"] - LOG_BYTES) > 0:
                    batch.log_floors[sandbox_id] = floor
            if not batch:
                return
            self._writing_sandboxes = bool(batch.sandboxes or batch.events)
            try:
                await self._in_thread(lambda: self._tables.apply(batch))
            except HostError:
                # State goes out with the next write. Logs would pile up, so they are let go.
                self._batch.sandboxes = batch.sandboxes | self._batch.sandboxes
                self._batch.snapshots = batch.snapshots | self._batch.snapshots
                self._batch.events[:0] = batch.events[-_MAX_UNWRITTEN_EVENTS:]
                self._batch.durable |= batch.durable
                raise
            finally:
                self._writing_sandboxes = False
            if batch.durable or batch.sandboxes:
                self._unsynced = {} if batch.durable else dict([batch.sandboxes.popitem()])
            self.on_events_written(batch.events)

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)
