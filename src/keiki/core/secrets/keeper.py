"""Each team's secrets. A value leaves only through `reveal`, which serves the egress proxy."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from keiki.core.catalog import Catalog
from keiki.core.ids import new_id, new_token
from keiki.core.paging import page_of
from keiki.core.policy import Operation, Principal
from keiki.core.records import Page
from keiki.core.secrets import placeholders
from keiki.core.tasks import Tasks
from keiki.core.vault import Vault
from keiki.errors import ConflictError, InvalidError, NotFoundError
from keiki.network import Network
from keiki.store import Database

MAX_PER_TEAM = 10_000
MAX_VALUE_BYTES = 32 * 1024
_MAX_METADATA_ENTRIES, _MAX_METADATA_BYTES = 32, 8192
_ID_PREFIX = "sec_"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# These say where a request goes and where it ends.
_FIXED_HEADERS = frozenset(
    ("host", "content-length", "transfer-encoding", "connection", "upgrade", "expect")
)


@dataclass(frozen=True, kw_only=True)
class Secret:
    id: str
    team_id: str
    name: str
    version: int
    metadata: Mapping[str, str]
    created_at: float
    updated_at: float
    placeholder: str = field(repr=False)
    sealed_value: str = field(repr=False)


class Secrets:
    def __init__(self, database: Database, vault: Vault, tasks: Tasks) -> None:
        self._catalog = Catalog(database, "secrets", Secret, MAX_PER_TEAM)
        self._vault = vault
        self._tasks = tasks
        self._ids: dict[tuple[str, str], str] = {}
        """By team, and name or placeholder."""
        for secret in self._catalog:
            self._ids.update(dict.fromkeys(_keys(secret), secret.id))

    async def create(
        self,
        caller: Principal,
        name: str,
        value: str,
        metadata: Mapping[str, str],
        *,
        randomized: bool = False,
    ) -> Secret:
        caller.require(Operation.SECRET)
        if not _NAME.fullmatch(name) or name.lower().startswith(_ID_PREFIX):
            raise InvalidError(
                "A secret's name takes 1 to 128 letters, digits, '-' and '_',"
                f" and cannot start with {_ID_PREFIX!r}"
            )
        name, secret_id, now = name.lower(), _ID_PREFIX + new_id(), time.time()
        secret = Secret(
            id=secret_id,
            team_id=caller.team.id,
            name=name,
            version=1,
            metadata=_checked_metadata(metadata),
            created_at=now,
            updated_at=now,
            placeholder=placeholders.of_token(new_token())
            if randomized
            else placeholders.of_name(name),
            sealed_value=self._vault.seal(_checked_value(value), secret_id),
        )

        async def add() -> Secret:
            async with self._catalog.lock:
                if (secret.team_id, name) in self._ids:
                    raise ConflictError(f"There is already a secret {name!r}")
                self._catalog.require_room(secret.team_id)
                await self._catalog.put(secret)
                self._ids.update(dict.fromkeys(_keys(secret), secret.id))
            return secret

        return await self._tasks.finish(add())

    def get(self, caller: Principal, reference: str) -> Secret:
        """`reference` is an ID or a name."""
        caller.require(Operation.READ)
        return self._find(caller, reference)

    def page(self, caller: Principal, *, limit: int, token: str | None) -> Page[Secret]:
        caller.require(Operation.READ)
        secrets = self._catalog.of_team(caller.team.id).values()
        return page_of(
            secrets, lambda s: (s.created_at, s.id), newest_first=True, limit=limit, token=token
        )

    async def update(
        self, caller: Principal, reference: str, value: str, metadata: Mapping[str, str] | None
    ) -> Secret:
        """Running sandboxes use the new value from their next request on."""
        caller.require(Operation.SECRET)

        async def change() -> Secret:
            async with self._catalog.lock:
                old = self._find(caller, reference)
                new = replace(
                    old,
                    version=old.version + 1,
                    metadata=old.metadata if metadata is None else _checked_metadata(metadata),
                    updated_at=time.time(),
                    sealed_value=self._vault.seal(_checked_value(value), old.id),
                )
                await self._catalog.put(new)
            return new

        return await self._tasks.finish(change())

    async def delete(self, caller: Principal, reference: str) -> None:
        caller.require(Operation.SECRET)

        async def remove() -> None:
            async with self._catalog.lock:
                await self._catalog.delete(secret := self._find(caller, reference))
                for key in _keys(secret):
                    del self._ids[key]

        await self._tasks.finish(remove())

    def check_rules(self, caller: Principal, network: Network) -> None:
        """Whoever writes a rule chooses where a secret goes, which is as good as reading it."""
        for rule in network.rules:
            for name, _ in rule.headers:
                if name.lower() in _FIXED_HEADERS:
                    raise InvalidError(f"A network rule cannot set the header {name}")
        for placeholder in placeholders.found_in(network.rules):
            caller.require(Operation.SECRET)
            self._meant_by(caller.team.id, placeholder)

    def reveal(self, team_id: str, placeholder: str) -> str:
        secret = self._meant_by(team_id, placeholder)
        return self._vault.open(secret.sealed_value, secret.id)

    def _meant_by(self, team_id: str, placeholder: str) -> Secret:
        if secret := self._catalog.get(self._ids.get((team_id, placeholder.lower()), "")):
            return secret
        if placeholders.is_randomized(placeholder):
            raise InvalidError("A randomized placeholder in the rules stands for no secret")
        raise InvalidError(f"{placeholder:.200} in the rules stands for no secret")

    def _find(self, caller: Principal, reference: str) -> Secret:
        secret_id = self._ids.get((caller.team.id, reference.lower()), reference)
        if secret := self._catalog.of_team(caller.team.id).get(secret_id):
            return secret
        raise NotFoundError(f"Secret {reference!r:.150} was not found")


def _keys(secret: Secret) -> list[tuple[str, str]]:
    return [(secret.team_id, secret.name), (secret.team_id, secret.placeholder)]


def _checked_value(value: str) -> str:
    """A key that was read from a file comes with a line end, and perhaps a byte order mark."""
    value = value.removeprefix("\ufeff").strip()
    if not 0 < len(value.encode()) <= MAX_VALUE_BYTES:
        raise InvalidError(f"A secret's value takes 1 to {MAX_VALUE_BYTES} bytes")
    if _CONTROL.search(value):
        raise InvalidError(
            "A secret's value goes into a header, so it cannot hold a control character or a line"
            " break"
        )
    return value


def _checked_metadata(metadata: Mapping[str, str]) -> Mapping[str, str]:
    size = sum(len(name.encode()) + len(value.encode()) for name, value in metadata.items())
    if len(metadata) > _MAX_METADATA_ENTRIES or size > _MAX_METADATA_BYTES:
        raise InvalidError(
            f"A secret's metadata takes up to {_MAX_METADATA_ENTRIES} entries"
            f" and {_MAX_METADATA_BYTES} bytes"
        )
    return metadata
