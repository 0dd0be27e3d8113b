"""Each team's events, and what each change to a sandbox says."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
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
from keiki.core.journal import Journal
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

_SWEEP_SECONDS = 3600
_KILL_REASONS = {"killed": "request", "expired": "timeout"}


class EventLog:
    def __init__(
        self, database: Database, journal: Journal, vault: Vault, settings: Settings, tasks: Tasks
    ) -> None:
        self.webhooks = Webhooks(database, vault, settings, tasks)
        self._tables = EventTables(database)
        self._journal = journal
        self._ends = defaultdict(int, self._tables.ends())
        self._sweeper = asyncio.create_task(self._keep_sweeping())
        journal.on_events_written = self._wake_webhooks

    def emit(self, sandbox: Sandbox, kind: Kind, **details: Any) -> None:
        now = time.time()
        event = event_of(sandbox, kind, now, details)
        record = EVENT_JSON.dump_json(event)
        self._ends[sandbox.team_id] += len(record)
        self._journal.put_event(
            {
                "id": event.id,
                "team_id": sandbox.team_id,
                "position": self._ends[sandbox.team_id],
                "sandbox_id": sandbox.id,
                "kind": kind.value,
                "time": now,
                "record": record.decode(),
                "webhook_ids": self.webhooks.subscribed(sandbox.team_id, kind),
            }
        )

    def network_changed(self, sandbox: Sandbox) -> None:
        network = sandbox.network
        egress = {
            "allowed_cidrs": network.allow_cidrs,
            "denied_cidrs": network.deny_cidrs,
            "allowed_domains": network.allow_hosts,
        }
        self.emit(sandbox, Kind.UPDATED, network_egress=egress)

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
        await self._journal.flush()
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
        self._sweeper.cancel()
        await self.webhooks.close()

    def _wake_webhooks(self, rows: Sequence[Row]) -> None:
        self.webhooks.wake({webhook_id for row in rows for webhook_id in row["webhook_ids"]})

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                oldest = time.time() - RETENTION_DAYS * 86400
                await asyncio.to_thread(self._tables.drop_older, oldest)
            except HostError as error:
                logger.warning("%s", error)
            await asyncio.sleep(_SWEEP_SECONDS)
