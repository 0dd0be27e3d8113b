"""Sends what the store says is owed to each webhook, until it arrives or is given up."""

import asyncio
import base64
import hashlib
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from keiki.core.catalog import Catalog
from keiki.core.events.event import EVENT_JSON
from keiki.core.events.webhook import ATTEMPTS_JSON, Attempt, Webhook
from keiki.core.settings import Settings
from keiki.core.vault import Vault
from keiki.errors import HostError, KeikiError
from keiki.store import Row
from keiki.store.events import EventTables

if TYPE_CHECKING:
    from keiki.network.poster import Poster

logger = logging.getLogger(__name__)

RETRY_SECONDS = (1, 5, 30, 120, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
_BATCH = 64
_AT_ONCE = 8
_STORE_RETRY_SECONDS = 5


def signature(secret: str, body: bytes) -> str:
    """E2B's scheme, which receivers written for E2B check."""
    return base64.b64encode(hashlib.sha256(secret.encode() + body).digest()).decode().rstrip("=")


class Courier:
    """Each webhook has a task of its own, so that a slow receiver holds up no other."""

    def __init__(
        self, webhooks: Catalog[Webhook], tables: EventTables, vault: Vault, settings: Settings
    ) -> None:
        self._webhooks = webhooks
        self._tables = tables
        self._vault = vault
        self._settings = settings
        self._poster: Poster | None = None
        self._workers: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._closed = False

    def wake(self, webhook_id: str) -> None:
        if webhook_id in self._workers:
            self._workers[webhook_id][1].set()
        elif not self._closed:
            woken = asyncio.Event()
            self._workers[webhook_id] = asyncio.create_task(self._work(webhook_id, woken)), woken

    async def close(self) -> None:
        """An attempt that is cut short is made again after the next start."""
        self._closed = True
        tasks = [task for task, _ in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._poster:
            await self._poster.close()

    async def _work(self, webhook_id: str, woken: asyncio.Event) -> None:
        try:
            while self._active(webhook_id):
                woken.clear()
                try:
                    wait = await self._send_due(webhook_id)
                except HostError as error:
                    logger.warning("%s", error)
                    wait = _STORE_RETRY_SECONDS
                with suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), wait)
        finally:
            del self._workers[webhook_id]

    def _active(self, webhook_id: str) -> Webhook | None:
        webhook = self._webhooks.get(webhook_id)
        return webhook if webhook and webhook.enabled else None

    async def _send_due(self, webhook_id: str) -> float | None:
        """Returns how long it is until more is due, or None if nothing is owed."""
        rows = await asyncio.to_thread(self._tables.unsettled, webhook_id, _BATCH)
        now = time.time()
        by_sandbox = defaultdict(list)
        for row in rows:
            if row["due_at"] <= now:
                by_sandbox[EVENT_JSON.validate_json(row["record"]).sandbox_id].append(row)
        if not by_sandbox:
            return rows[0]["due_at"] - now if rows else None
        outcomes: list[Row] = []
        slots = asyncio.Semaphore(_AT_ONCE)

        async def send_in_order(rows: Sequence[Row]) -> None:
            async with slots:
                for row in rows:
                    if webhook := self._active(webhook_id):
                        outcomes.append(await self._send(webhook, row))

        try:
            await asyncio.gather(*map(send_in_order, by_sandbox.values()))
        finally:
            if outcomes:
                await asyncio.to_thread(self._tables.note_attempts, webhook_id, outcomes)
        return 0

    async def _send(self, webhook: Webhook, row: Row) -> Row:
        attempts = ATTEMPTS_JSON.validate_json(row["attempts"])
        attempt = await self._attempt(webhook, row["record"].encode())
        due_at = None
        if attempt.error and len(attempts) < len(RETRY_SECONDS):
            due_at = time.time() + RETRY_SECONDS[len(attempts)]
        record = ATTEMPTS_JSON.dump_json([*attempts, attempt]).decode()
        return {"event": row["event_id"], "due_at": due_at, "attempts": record}

    async def _attempt(self, webhook: Webhook, body: bytes) -> Attempt:
        from keiki.network.poster import Poster  # Only a server with webhooks pays for it.

        settings = self._settings
        self._poster = self._poster or Poster(settings.perimeter, settings.trusted_certificates)
        attempt_id, began = str(uuid.uuid4()), time.time()
        status = error = None
        try:
            headers = {
                "e2b-webhook-id": webhook.id,
                "e2b-delivery-id": attempt_id,
                "e2b-signature-version": "v1",
                "e2b-signature": signature(
                    self._vault.open(webhook.sealed_secret, webhook.id), body
                ),
            }
            status = await self._poster.post_json(webhook.url, headers, body)
            if not 200 <= status < 300:
                error = f"The receiver answered {status}"
        except KeikiError as failure:
            error = f"{failure.message} ({failure.hint})" if failure.hint else failure.message
        return Attempt(attempt_id, began, int((time.time() - began) * 1000), status, error)
