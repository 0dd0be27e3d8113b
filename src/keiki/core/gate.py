"""Turns a key into a caller, and limits each team's rate of requests."""

import math
import time
from dataclasses import dataclass

from keiki.core import metrics
from keiki.core.access import DEFAULT_TEAM, Access, Key, digest_of
from keiki.core.errors import RateLimitedError
from keiki.core.ids import same_secret
from keiki.core.policy import Principal, Team
from keiki.errors import ForbiddenError, UnauthenticatedError

_LOOKUP_DIGITS = 16


@dataclass(slots=True)
class Bucket:
    tokens: float = math.inf
    filled_at: float = 0.0

    def take(self, now: float, rate: int, burst: int) -> None:
        self.tokens = min(self.tokens + (now - self.filled_at) * rate, burst)
        self.filled_at = now
        if self.tokens < 1:
            raise RateLimitedError(
                limit=burst,
                retry_after=math.ceil((1 - self.tokens) / rate),
                reset=math.ceil((burst - self.tokens) / rate),
            )
        self.tokens -= 1


class Gate:
    def __init__(self, access: Access, *, no_auth: bool) -> None:
        self._access = access
        self._no_auth = no_auth
        self._revision = -1
        self._teams: dict[str, Team] = {}
        self._keys: dict[str, Key] = {}
        self._by_digest: dict[str, Key] = {}
        self._buckets: dict[str, Bucket] = {}

    def authenticate(self, secret: str | None) -> Principal:
        self._refresh()
        digest = digest_of(secret or "")
        key = self._by_digest.get(digest[:_LOOKUP_DIGITS])
        if key and not same_secret(digest, key.digest):
            key = None
        caller = self._caller(key, "API key is not valid" if secret else None)
        team = caller.team
        if team.requests_per_second:
            bucket = self._buckets.setdefault(team.id, Bucket())
            try:
                bucket.take(time.monotonic(), team.requests_per_second, team.request_burst or 1)
            except RateLimitedError:
                metrics.REFUSED["rate"].inc()
                raise
        return caller

    def holder(self, key_id: str) -> Principal:
        """The caller behind an access token, who is as good as their key is now."""
        self._refresh()
        return self._caller(self._keys.get(key_id), "access token is not valid")

    def team(self, team_id: str) -> Team:
        self._refresh()
        return self._teams[team_id]

    def operator(self) -> Principal:
        """The default team, with no key."""
        self._refresh()
        return Principal(next(t for t in self._teams.values() if t.name == DEFAULT_TEAM), "")

    def _caller(self, key: Key | None, unknown: str | None) -> Principal:
        if key and key.status == "active":
            caller = Principal(self._teams[key.team_id], key.id, key.policy)
        elif key is None and self._no_auth:
            caller = self.operator()
        else:
            metrics.REFUSED["key"].inc()
            message = f"API key is {key.status}" if key else unknown
            raise UnauthenticatedError(message or "authorization header is missing")
        if caller.team.banned:
            raise ForbiddenError("team is banned")
        return caller

    def _refresh(self) -> None:
        if (revision := self._access.revision()) != self._revision:
            teams, keys = self._access.load()
            self._teams = {team.id: team for team in teams}
            self._keys = {key.id: key for key in keys}
            self._by_digest = {key.digest[:_LOOKUP_DIGITS]: key for key in keys}
            self._revision = revision
