"""Each team's webhooks."""

import asyncio
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from keiki.core.catalog import Catalog
from keiki.core.events.courier import Courier
from keiki.core.events.event import EVENT_JSON, Kind
from keiki.core.events.webhook import ATTEMPTS_JSON, Delivery, Webhook
from keiki.core.policy import Operation, Principal
from keiki.core.records import Page
from keiki.core.settings import Settings
from keiki.core.tasks import Tasks
from keiki.core.vault import Vault
from keiki.errors import ForbiddenError, InvalidError, NotFoundError
from keiki.network.policy import Names, is_range
from keiki.store import Database
from keiki.store.events import EventTables

MAX_PER_TEAM = 32
_RESOLVE_SECONDS = 3


class Webhooks:
    def __init__(self, database: Database, vault: Vault, settings: Settings, tasks: Tasks) -> None:
        self._catalog = Catalog(database, "webhooks", Webhook, MAX_PER_TEAM)
        self._tables = EventTables(database)
        self._vault = vault
        self._perimeter = settings.perimeter
        self._tasks = tasks
        self._courier = Courier(self._catalog, self._tables, vault, settings)
        self.wake(webhook.id for webhook in self._catalog)

    async def create(
        self,
        caller: Principal,
        *,
        name: str,
        url: str,
        kinds: Sequence[Kind],
        secret: str,
        enabled: bool = True,
    ) -> Webhook:
        """Raises ForbiddenError if the key or the perimeter closes its host."""
        caller.require(Operation.CREATE, Operation.READ)
        await self._check_target(caller, url)
        webhook_id = str(uuid.uuid4())
        webhook = Webhook(
            id=webhook_id,
            team_id=caller.team.id,
            created_at=time.time(),
            name=name,
            url=url,
            enabled=enabled,
            kinds=tuple(dict.fromkeys(kinds)),
            sealed_secret=self._vault.seal(secret, webhook_id),
        )

        async def add() -> None:
            async with self._catalog.lock:
                self._catalog.require_room(caller.team.id)
                await self._catalog.put(webhook)

        await self._tasks.finish(add())
        return webhook

    def get(self, caller: Principal, webhook_id: str) -> Webhook:
        caller.require(Operation.READ)
        return self._find(caller, webhook_id)

    def all(self, caller: Principal) -> list[Webhook]:
        caller.require(Operation.READ)
        return sorted(self._catalog.of_team(caller.team.id).values(), key=lambda w: w.created_at)

    async def update(
        self,
        caller: Principal,
        webhook_id: str,
        *,
        name: str | None = None,
        url: str | None = None,
        kinds: Sequence[Kind] | None = None,
        secret: str | None = None,
        enabled: bool | None = None,
    ) -> Webhook:
        """Deliveries that are still owed use the new URL and secret."""
        caller.require(Operation.CREATE, Operation.READ, Operation.DELETE)
        self._find(caller, webhook_id)
        if url is not None:
            await self._check_target(caller, url)

        async def change() -> Webhook:
            async with self._catalog.lock:
                old = self._find(caller, webhook_id)
                sealed = self._vault.seal(secret, old.id) if secret else old.sealed_secret
                new = replace(
                    old,
                    name=name or old.name,
                    url=url or old.url,
                    kinds=tuple(dict.fromkeys(kinds or old.kinds)),
                    sealed_secret=sealed,
                    enabled=old.enabled if enabled is None else enabled,
                )
                await self._catalog.put(new)
            self.wake([new.id])
            return new

        return await self._tasks.finish(change())

    async def delete(self, caller: Principal, webhook_id: str) -> None:
        caller.require(Operation.DELETE)

        async def remove() -> None:
            async with self._catalog.lock:
                await self._catalog.delete(self._find(caller, webhook_id))
            self.wake([webhook_id])

        await self._tasks.finish(remove())

    async def deliveries(
        self, caller: Principal, webhook_id: str, *, limit: int, before: int | None = None
    ) -> Page[Delivery]:
        """Newest first. The page's token is the next `before`."""
        self.get(caller, webhook_id)
        rows = await asyncio.to_thread(self._tables.history, webhook_id, before, limit + 1)
        found = []
        for row in rows[:limit]:
            event = EVENT_JSON.validate_json(row["record"])
            due_at = event.timestamp.timestamp() if row["due_at"] == 0 else row["due_at"]
            found.append(Delivery(event, ATTEMPTS_JSON.validate_json(row["attempts"]), due_at))
        return Page(found, str(rows[limit - 1]["position"]) if len(rows) > limit else None)

    def subscribed(self, team_id: str, kind: Kind) -> list[str]:
        webhooks = self._catalog.of_team(team_id).values()
        return [webhook.id for webhook in webhooks if webhook.enabled and kind in webhook.kinds]

    def wake(self, webhook_ids: Iterable[str]) -> None:
        for webhook_id in webhook_ids:
            self._courier.wake(webhook_id)

    async def close(self) -> None:
        await self._courier.close()

    def _find(self, caller: Principal, webhook_id: str) -> Webhook:
        if webhook := self._catalog.of_team(caller.team.id).get(webhook_id):
            return webhook
        raise NotFoundError(f"Webhook {webhook_id!r:.100} was not found")

    async def _check_target(self, caller: Principal, url: str) -> None:
        host = host_of(url)
        if policy := caller.policy:
            names = policy.net_allow_max
            if is_range(host) and not policy.net_full_egress:
                raise ForbiddenError("a webhook to an address needs net_full_egress on this key")
            if not is_range(host) and names is not None and host not in Names(names, deep=False):
                raise ForbiddenError(f"host {host!r} is not in this key's net_allow_max")
        try:
            async with asyncio.timeout(_RESOLVE_SECONDS):
                await self._perimeter.resolve(host)
        except OSError:
            pass  # The name may exist later. Each delivery checks again.


def host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError as error:
        raise InvalidError(f"The webhook's URL is not valid: {error}") from None
    # Parsers disagree about other characters, and so could about the host.
    if not (url.isascii() and url.isprintable()) or " " in url or "\\" in url:
        raise InvalidError("The webhook's URL must be percent-encoded ASCII")
    if parts.scheme not in ("http", "https") or not host:
        raise InvalidError("The webhook's URL must start with http:// or https:// and a host")
    if "@" in parts.netloc:
        raise InvalidError(
            "The webhook's URL must not hold a password", hint="Check the signature instead."
        )
    return host.removesuffix(".")
