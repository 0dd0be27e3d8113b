"""A team's webhooks, volumes or secrets: read from memory, and written through to the store."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Generic, Protocol, TypeVar

from pydantic import TypeAdapter

from keiki.core.errors import TeamLimitError
from keiki.store import Database
from keiki.store.records import RecordTable


class Owned(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def team_id(self) -> str: ...


T = TypeVar("T", bound=Owned)


class Catalog(Generic[T]):
    """Change it under `lock`, in a task that no caller can cancel."""

    def __init__(self, database: Database, name: str, kind: type[T], most: int) -> None:
        self.lock = asyncio.Lock()
        self._name = name
        self._most = most
        self._json = TypeAdapter(kind)
        self._table = RecordTable(database, name)
        self._by_id: dict[str, T] = {}
        self._by_team: dict[str, dict[str, T]] = defaultdict(dict)
        for record in self._table.load():
            self._index(self._json.validate_json(record))

    def __iter__(self) -> Iterator[T]:
        return iter(self._by_id.values())

    def get(self, item_id: str) -> T | None:
        """Whichever team it belongs to."""
        return self._by_id.get(item_id)

    def of_team(self, team_id: str) -> Mapping[str, T]:
        return self._by_team[team_id]

    def require_room(self, team_id: str) -> None:
        if len(self._by_team[team_id]) >= self._most:
            raise TeamLimitError(f"The team has reached its limit of {self._most} {self._name}")

    async def put(self, item: T) -> None:
        await asyncio.to_thread(self._table.put, item.id, self._json.dump_json(item).decode())
        self._index(item)

    async def delete(self, item: T) -> None:
        """It is gone to readers at once, and comes back if the store fails."""
        del self._by_id[item.id], self._by_team[item.team_id][item.id]
        try:
            await asyncio.to_thread(self._table.delete, item.id)
        except BaseException:
            self._index(item)
            raise

    def _index(self, item: T) -> None:
        self._by_id[item.id] = self._by_team[item.team_id][item.id] = item
