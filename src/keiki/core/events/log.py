"""Each team's events, written in batches behind the calls that cause them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from keiki.core.events.event import (
    EVENT_JSON,
    RETENTION_DAYS,
    Kind,
    SandboxEvent,
    event_of,
    execution_of,
    moment,
)
from keiki.core.events.webhooks import Webhooks
from keiki.core.policy import Operation, Principal
from keiki.core.sandbox import Sandbox
from keiki.core.settings import Settings
from keiki.core.states import State
from keiki.core.tasks import Tasks
from keiki.core.vault import Vault
from keiki.errors import HostError
from keiki.store import Database, Row
from keiki.store.events import EventTables

logger = logging.getLogger(__name__)

TEAM_BYTES = 512 << 20
"""How much of each team's events is kept."""
_DELAY_SECONDS = 0.1
_RETRY_SECONDS = 5
_SWEEP_SECONDS = 3600
_MAX_UNWRITTEN = 10_000
_KILL_REASONS = {"killed": "request", "expired": "timeout"}


class EventLog:
    def __init__(self, database: Database, vault: Vault, settings: Settings, tasks: Tasks) -> None:
        self.webhooks = Webhooks(database, vault, settings, tasks)
        self._tables = EventTables(database)
        self._tasks = tasks
        self._ends = defaultdict(int, self._tables.ends())
        self._rows: list[Row] = []
        self._owed: list[Row] = []
        self._writing = asyncio.Lock()
        self._schedule(_SWEEP_SECONDS)

    def emit(self, sandbox: Sandbox, kind: Kind, **details: Any) -> None:
        now = time.time()
        event = event_of(sandbox, kind, now, details)
        record = EVENT_JSON.dump_json(event)
        self._ends[sandbox.team_id] += len(record)
        position = self._ends[sandbox.team_id]
        if not self._rows:
            self._timer.cancel()
            self._schedule(_DELAY_SECONDS)
        self._rows.append(
            {
                "id": event.id,
                "team_id": sandbox.team_id,
                "position": position,
                "sandbox_id": sandbox.id,
                "kind": kind.value,
                "time": now,
                "record": record.decode(),
            }
        )
        # Due at 0, so that first attempts go in order, and ahead of all retries.
        owed = {"event_id": event.id, "position": position, "due_at": 0, "attempts": "[]"}
        for webhook_id in self.webhooks.subscribed(sandbox.team_id, kind):
            self._owed.append({**owed, "webhook_id": webhook_id})

    def timeout_changed(self, sandbox: Sandbox) -> None:
        assert sandbox.end_at is not None
        self.emit(sandbox, Kind.UPDATED, set_timeout=moment(sandbox.end_at))

    def paused(self, sandbox: Sandbox) -> None:
        self.emit(sandbox, Kind.PAUSED, execution=execution_of(sandbox, time.time()))

    def ending(self, sandbox: Sandbox, reason: str, cause: str) -> None:
        """Call before its state changes. One that never started was never announced."""
        if sandbox.state is State.STARTING:
            return
        details: dict[str, Any] = {"kill_reason": _KILL_REASONS.get(reason, reason), "cause": cause}
        if sandbox.state.listed_as is State.RUNNING:
            details["execution"] = execution_of(sandbox, time.time())
        self.emit(sandbox, Kind.KILLED, **details)

    def lost(self, sandbox: Sandbox, cause: str) -> None:
        """It ended while no daemon watched, so nobody knows when."""
        self.emit(sandbox, Kind.KILLED, kill_reason="lost", cause=cause)

    async def read(
        self,
        caller: Principal,
        sandbox_id: str | None = None,
        kinds: Collection[Kind] = (),
        *,
        newest_first: bool = True,
        offset: int = 0,
        limit: int = 10,
    ) -> list[SandboxEvent]:
        """It includes every event of a call that has returned."""
        caller.require(Operation.READ)
        if self._rows or self._writing.locked():
            await self._tasks.finish(self._write())
        rows = await asyncio.to_thread(
            self._tables.read,
            caller.team.id,
            sandbox_id,
            kinds,
            newest_first=newest_first,
            offset=offset,
            limit=limit,
        )
        return [EVENT_JSON.validate_json(row["record"]) for row in rows]

    async def close(self) -> None:
        await self.webhooks.close()
        with suppress(HostError):
            await self._write()
        self._timer.cancel()

    def _schedule(self, delay: float) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(delay, lambda: self._tasks.spawn(self._write()))

    async def _write(self) -> None:
        async with self._writing:
            rows, owed, self._rows, self._owed = self._rows, self._owed, [], []
            self._timer.cancel()
            self._schedule(_SWEEP_SECONDS)
            ends = {row["team_id"]: row["position"] for row in rows}
            floors = {team: end - TEAM_BYTES for team, end in ends.items() if end > TEAM_BYTES}
            oldest = time.time() - RETENTION_DAYS * 86400
            try:
                await asyncio.to_thread(self._tables.append, rows, owed, floors, oldest)
            except HostError as error:
                kept = len(rows) < _MAX_UNWRITTEN
                logger.warning("%d events %s: %s", len(rows), "wait" if kept else "are lost", error)
                if kept:
                    self._rows[:0], self._owed[:0] = rows, owed
                    self._timer.cancel()
                    self._schedule(_RETRY_SECONDS)
                raise
            self.webhooks.wake({row["webhook_id"] for row in owed})
