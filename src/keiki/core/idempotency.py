"""Gives a repeated create the first one's sandbox."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from keiki.core.limits import check_range
from keiki.core.records import SandboxSpec
from keiki.errors import ConflictError

MAX_KEY_LENGTH = 255
MAX_REMEMBERED = 50_000
REMEMBERED_SECONDS = 24 * 3600


@dataclass(slots=True)
class _Attempt:
    fingerprint: bytes
    began: float
    outcome: asyncio.Future[str | None] = field(default_factory=asyncio.Future)


class Idempotency:
    def __init__(self) -> None:
        self._attempts: OrderedDict[tuple[str, str], _Attempt] = OrderedDict()

    async def once(
        self, team_id: str, key: str, spec: SandboxSpec, create: Callable[[], Awaitable[str]]
    ) -> str:
        """The sandbox's ID. An attempt that failed or lost its caller is forgotten."""
        check_range("the length of an idempotency key", len(key), 1, MAX_KEY_LENGTH)
        self._forget_old()
        fingerprint = _fingerprint(spec)
        while earlier := self._attempts.get((team_id, key)):
            if earlier.fingerprint != fingerprint:
                raise ConflictError("The idempotency key was already used for a different request")
            if sandbox_id := await asyncio.shield(earlier.outcome):
                return sandbox_id
        attempt = self._attempts[team_id, key] = _Attempt(fingerprint, time.monotonic())
        try:
            sandbox_id = await create()
        except BaseException:
            self._attempts.pop((team_id, key), None)
            attempt.outcome.set_result(None)
            raise
        attempt.outcome.set_result(sandbox_id)
        return sandbox_id

    def _forget_old(self) -> None:
        horizon = time.monotonic() - REMEMBERED_SECONDS
        while self._attempts and (
            len(self._attempts) >= MAX_REMEMBERED
            or next(iter(self._attempts.values())).began < horizon
        ):
            self._attempts.popitem(last=False)


def _fingerprint(spec: SandboxSpec) -> bytes:
    ordered = replace(
        spec, metadata=dict(sorted(spec.metadata.items())), env=dict(sorted(spec.env.items()))
    )
    return hashlib.sha256(ascii(ordered).encode()).digest()
