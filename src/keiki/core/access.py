"""Managing teams and keys. It works with or without a daemon, which sees each change at once."""

import hashlib
import os
import re
import secrets
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import ValidationError

from keiki.core.ids import new_id
from keiki.core.limits import check_range
from keiki.core.policy import Policy, Team
from keiki.errors import ConflictError, HostError, InvalidError, NotFoundError
from keiki.store import AccessTables, Database

DEFAULT_TEAM = "default"
_FIRST_KEY_FILE = "api-key"
_TEAM_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")
_MAX_TEXT_LENGTH = 200
_MAX_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Key:
    id: str
    team_id: str
    name: str
    digest: str
    first: bool
    policy: Policy | None
    created_at: float
    expires_at: float | None
    revoked_at: float | None

    @property
    def status(self) -> str:
        if self.revoked_at is not None:
            return "revoked"
        expired = self.expires_at is not None and self.expires_at <= time.time()
        return "expired" if expired else "active"


def digest_of(secret: str) -> str:
    """A key is 160 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def parse_policy(text: str) -> Policy:
    try:
        return Policy.model_validate_json(text, strict=True)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
            for fault in error.errors()
        )
        raise InvalidError(f"The policy is not valid: {'; '.join(faults)}") from None


def read_first_key(data_dir: Path) -> str:
    """The key made on first start. Raises NotFoundError if there is none."""
    path = data_dir / _FIRST_KEY_FILE
    try:
        return path.read_text("utf-8-sig", "replace").strip()
    except FileNotFoundError:
        raise NotFoundError(
            f"There is no key in {data_dir}", hint="`keiki serve` makes one when it starts."
        ) from None
    except OSError as error:
        raise HostError(
            f"Cannot read {path}: {error.strerror}", hint="Run this as the server's user."
        ) from error


class Access:
    def __init__(self, tables: AccessTables, data_dir: Path) -> None:
        self._tables = tables
        self._data_dir = data_dir
        if not any(team.name == DEFAULT_TEAM for team in self.load()[0]):
            tables.add_team(asdict(Team(str(uuid.uuid4()), DEFAULT_TEAM, time.time())))

    @classmethod
    @contextmanager
    def open(cls, data_dir: Path) -> Iterator["Access"]:
        with closing(Database(data_dir)) as database, closing(AccessTables(database)) as tables:
            yield cls(tables, data_dir)

    def revision(self) -> int:
        return self._tables.revision()

    def load(self) -> tuple[list[Team], list[Key]]:
        teams, keys = self._tables.load()
        return [Team(**row) for row in teams], [
            Key(**{**row, "policy": row["policy"] and parse_policy(row["policy"])}) for row in keys
        ]

    def team(self, name_or_id: str) -> Team:
        for team in self.load()[0]:
            if name_or_id.lower() in (team.name, team.id):
                return team
        raise NotFoundError(f"There is no team {name_or_id!r}", hint="See `keiki teams list`.")

    def create_team(self, name: str) -> Team:
        team = Team(str(uuid.uuid4()), name.lower(), time.time())
        if not _TEAM_NAME.fullmatch(team.name):
            raise InvalidError("A team's name takes 1 to 63 letters, digits and '-'")
        if not self._tables.add_team(asdict(team)):
            raise ConflictError(f"There is already a team {team.name!r}")
        return team

    def change_team(self, name: str, **changes: bool | int | str) -> None:
        """`changes` are fields of Team."""
        team = self.team(name)
        for field, value in changes.items():
            if isinstance(value, str):
                _check_text(field, value)
            else:
                check_range(field, value, 0, _MAX_LIMIT)
        if changes:
            self._tables.change_team(team.id, changes)

    def create_key(
        self,
        team: str = DEFAULT_TEAM,
        *,
        name: str = "",
        policy: Policy | None = None,
        lifetime: float | None = None,
    ) -> tuple[Key, str]:
        """The key's record, and its secret, which is not kept."""
        _check_text("name", name)
        check_range("a key's lifetime in seconds", lifetime, 1, _MAX_LIMIT)
        secret = _new_secret()
        return self._add_key(secret, self.team(team), name, policy, lifetime, first=False), secret

    def revoke_key(self, key_id: str) -> Key:
        key = next((key for key in self.load()[1] if key.id == key_id.lower()), None)
        if key is None:
            raise NotFoundError("No key has that ID", hint="See `keiki keys list`.")
        if key.revoked_at is None:
            self._tables.change_key(key.id, {"revoked_at": time.time()})
            if key.first:
                (self._data_dir / _FIRST_KEY_FILE).unlink(missing_ok=True)
        return key

    def ensure_first_key(self) -> None:
        """Make a first key unless the file holds the one in force, which it then replaces."""
        path = self._data_dir / _FIRST_KEY_FILE
        digest = digest_of(read_first_key(self._data_dir)) if path.exists() else None
        for key in self.load()[1]:
            if key.first and key.revoked_at is None:
                if key.digest == digest:
                    return
                self.revoke_key(key.id)
        secret = _new_secret()
        with tempfile.NamedTemporaryFile("w", dir=self._data_dir, delete=False) as file:
            print(secret, file=file, flush=True)
            os.fsync(file.fileno())
        os.replace(file.name, path)
        self._add_key(secret, self.team(DEFAULT_TEAM), "first", None, None, first=True)

    def _add_key(
        self,
        secret: str,
        team: Team,
        name: str,
        policy: Policy | None,
        lifetime: float | None,
        *,
        first: bool,
    ) -> Key:
        now = time.time()
        expires_at = None if lifetime is None else now + lifetime
        key = Key(new_id(), team.id, name, digest_of(secret), first, policy, now, expires_at, None)
        text = policy and policy.model_dump_json(exclude_defaults=True)
        self._tables.add_key(vars(key) | {"policy": text})
        return key


def _new_secret() -> str:
    """Older E2B clients insist on this form."""
    return f"e2b_{secrets.token_hex(20)}"


def _check_text(what: str, text: str) -> None:
    if len(text) > _MAX_TEXT_LENGTH or not text.isprintable():
        raise InvalidError(f"The {what} must be one line of at most {_MAX_TEXT_LENGTH} characters")
