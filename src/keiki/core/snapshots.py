"""The stored snapshots and templates, and their names."""

import asyncio
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from keiki.core import metrics
from keiki.core.held import Held
from keiki.core.ids import new_id
from keiki.core.journal import Journal
from keiki.core.policy import Team
from keiki.core.records import BASE, DEFAULT_TAG, Snapshot
from keiki.core.sandbox import Sandbox
from keiki.core.tasks import Tasks
from keiki.errors import InvalidError, KeikiError

_RETRY_SECONDS = 60
_NAME = re.compile(r"[a-z0-9_-][a-z0-9._-]{0,127}")


@dataclass(frozen=True)
class Stored:
    snapshot: Snapshot
    held: Held
    built_from: str | None = None
    """For a template, what must change for it to be rebuilt."""


def split_reference(team: Team, reference: str) -> tuple[str, str | None]:
    """`[team/]name[:tag]` as the full name and the tag. Letter case does not matter."""
    name, colon, tag = reference.strip().lower().partition(":")
    return name if "/" in name else f"{team.name}/{name}", tag if colon else None


def snapshot_of(source: Sandbox, name: str | None, tag: str, has_memory: bool) -> Snapshot:
    return Snapshot(
        id=new_id(),
        team_id=source.team_id,
        source_id=source.id,
        ancestors=(source.id, *source.ancestors),
        root_template=source.root_template,
        generation=source.generation,
        name=name,
        tag=tag,
        created_at=time.time(),
        resources=source.resources,
        has_memory=has_memory,
        env=source.env,
        network=source.network,
        user=source.user,
        workdir=source.workdir,
    )


class Snapshots:
    def __init__(self, journal: Journal, tasks: Tasks) -> None:
        self._journal = journal
        self._tasks = tasks
        self._changing = asyncio.Lock()
        self._by_id: dict[str, Stored] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._by_name: dict[str, dict[str, Stored]] = {}

    def all(self) -> Iterable[Stored]:
        return self._by_id.values()

    def close(self) -> None:
        for timer in self._expiries.values():
            timer.cancel()

    def of_team(self, team_id: str | None) -> list[Stored]:
        """None gives the templates."""
        return [stored for stored in self._by_id.values() if stored.snapshot.team_id == team_id]

    def __contains__(self, snapshot_id: object) -> bool:
        return snapshot_id in self._by_id

    def matching(self, team: Team, reference: str) -> list[Stored]:
        """The team's snapshots with that ID or name. A name with no tag matches every tag."""
        name, tag = split_reference(team, reference)
        stored = self._by_id.get(name.removeprefix(f"{team.name}/"))
        if stored and stored.snapshot.team_id == team.id:
            return [stored] if tag in (None, DEFAULT_TAG, stored.snapshot.tag) else []
        return [
            stored
            for stored in self._by_name.get(name, {}).values()
            if stored.snapshot.team_id == team.id and tag in (None, stored.snapshot.tag)
        ]

    def find(self, team: Team, reference: str) -> Stored | None:
        """As `matching`, with no tag meaning the default one."""
        tagged = reference if ":" in reference else f"{reference}:{DEFAULT_TAG}"
        return next(iter(self.matching(team, tagged)), None)

    def template(self, reference: str) -> Stored | None:
        stored = self._by_id.get(reference.strip().lower().removesuffix(f":{DEFAULT_TAG}"))
        return stored if stored and stored.snapshot.team_id is None else None

    def checked_name(self, team: Team, reference: str) -> tuple[str, str]:
        name, tag = split_reference(team, reference)
        owner, _, own = name.partition("/")
        tag = DEFAULT_TAG if tag is None else tag
        if owner != team.name:
            raise InvalidError(f"A snapshot's name may start only with '{team.name}/'")
        if not (_NAME.fullmatch(own) and _NAME.fullmatch(tag)):
            raise InvalidError(
                "A snapshot's name and tag each take 1 to 128 letters, digits, '-', '_' and '.'"
            )
        if own == BASE or own in self._by_id:
            raise InvalidError(f"{own!r} already names a template or a snapshot")
        return name, tag

    def index(self, stored: Stored) -> None:
        snapshot = stored.snapshot
        self._by_id[snapshot.id] = stored
        if snapshot.name:
            self._by_name.setdefault(snapshot.name, {})[snapshot.tag] = stored
        if snapshot.expires_at is not None:
            self._expire_in(snapshot.expires_at - time.time(), stored)
        metrics.SNAPSHOTS.set(len(self._by_id))

    def _expire_in(self, seconds: float, stored: Stored) -> None:
        def expire() -> None:
            self._expire_in(_RETRY_SECONDS, stored)  # A deletion that succeeds cancels this.
            self._tasks.spawn(self._delete([stored]))

        self._expiries[stored.snapshot.id] = asyncio.get_running_loop().call_later(seconds, expire)

    async def add(self, stored: Stored) -> None:
        """Take over its share of a stored checkpoint, and replace the holder of its name."""
        await self._tasks.finish(self._add(stored))

    async def delete(self, doomed: list[Stored]) -> None:
        await self._tasks.finish(self._delete(doomed))

    async def _add(self, stored: Stored) -> None:
        snapshot = stored.snapshot
        async with self._changing:
            holder = self._by_name.get(snapshot.name or "", {}).get(snapshot.tag)
            try:
                await self._change([holder] if holder else [], [stored])
            except KeikiError:
                stored.held.drop()
                raise

    async def _delete(self, doomed: list[Stored]) -> None:
        async with self._changing:
            await self._change([s for s in doomed if self._by_id.get(s.snapshot.id) is s], [])

    async def _change(self, old: list[Stored], new: list[Stored]) -> None:
        """The database goes first, so that a checkpoint is never freed while a row needs it."""
        self._write(old, new)
        try:
            await self._journal.commit()
        except KeikiError:
            self._write(new, old)
            raise
        for stored in old:
            snapshot = stored.snapshot
            del self._by_id[snapshot.id]
            if timer := self._expiries.pop(snapshot.id, None):
                timer.cancel()
            if snapshot.name:
                del self._by_name[snapshot.name][snapshot.tag]
                if not self._by_name[snapshot.name]:
                    del self._by_name[snapshot.name]
            stored.held.drop()
        for stored in new:
            self.index(stored)
        metrics.SNAPSHOTS.set(len(self._by_id))

    def _write(self, old: Iterable[Stored], new: Iterable[Stored]) -> None:
        for stored in old:
            self._journal.forget_snapshot(stored.snapshot.id)
        for stored in new:
            checkpoint_id = stored.held.checkpoint.id
            self._journal.put_snapshot(stored.snapshot, checkpoint_id, stored.built_from)
