"""Gives a repeated create the first one's sandbox."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace

from keiki.core.limits import check_range
from keiki.core.records import SandboxSpec
from keiki.core.sandbox import Sandbox
from keiki.errors import ConflictError

MAX_KEY_LENGTH = 255
MAX_REMEMBERED = 50_000
REMEMBERED_SECONDS = 24 * 3600


@dataclass(slots=True)
class _Attempt:
    fingerprint: str
    began: float
    outcome: asyncio.Future[str | None] = field(default_factory=asyncio.Future)


class Idempotency:
    def __init__(self) -> None:
        self._attempts: OrderedDict[tuple[str, str], _Attempt] = OrderedDict()

    def recall(self, sandboxes: Iterable[Sandbox]) -> None:
        """Take back the keys of the sandboxes that outlived an earlier daemon."""
        for sandbox in sorted(sandboxes, key=lambda each: each.created_at):
            if sandbox.idempotency:
                key, fingerprint = sandbox.idempotency
                attempt = _Attempt(fingerprint, sandbox.created_at)
                attempt.outcome.set_result(sandbox.id)
                self._attempts[sandbox.team_id, key] = attempt

    async def once(
        self,
        team_id: str,
        key: str,
        spec: SandboxSpec,
        create: Callable[[tuple[str, str]], Awaitable[str]],
    ) -> str:
        """The sandbox's ID. An attempt that failed or lost its caller is forgotten.

        `create` is given what to keep in `Sandbox.idempotency`.
        """
        check_range("the length of an idempotency key", len(key), 1, MAX_KEY_LENGTH)
        self._forget_old()
        fingerprint = _fingerprint(spec)
        while earlier := self._attempts.get((team_id, key)):
            if earlier.fingerprint != fingerprint:
                raise ConflictError("The idempotency key was already used for a different request")
            if sandbox_id := await asyncio.shield(earlier.outcome):
                return sandbox_id
        attempt = self._attempts[team_id, key] = _Attempt(fingerprint, time.time())
        try:
            sandbox_id = await create((key, fingerprint))
        except BaseException:
            self._attempts.pop((team_id, key), None)
            attempt.outcome.set_result(None)
            raise
        attempt.outcome.set_result(sandbox_id)
        return sandbox_id

    def _forget_old(self) -> None:
        horizon = time.time() - REMEMBERED_SECONDS
        while self._attempts and (
            len(self._attempts) >= MAX_REMEMBERED
            or next(iter(self._attempts.values())).began < horizon
        ):
            self._attempts.popitem(last=False)


def _fingerprint(spec: SandboxSpec) -> str:
    ordered = replace(
        spec, metadata=dict(sorted(spec.metadata.items())), env=dict(sorted(spec.env.items()))
    )
    return hashlib.sha256(ascii(ordered).encode()).hexdigest()
