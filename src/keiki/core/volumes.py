"""Each team's volumes, and who has them mounted."""

import hmac
import re
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from keiki.core.catalog import Catalog
from keiki.core.errors import TeamLimitError
from keiki.core.gate import Gate
from keiki.core.ids import new_id, new_token, same_secret
from keiki.core.instance import Instance
from keiki.core.limits import check_range
from keiki.core.mounts import VolumeMount, checked_mounts
from keiki.core.policy import Operation, Principal, Team
from keiki.core.sandbox import Sandbox
from keiki.core.tasks import Tasks
from keiki.engine.volumes import Files, VolumeStore
from keiki.errors import ConflictError, InvalidError, NotFoundError, UnauthenticatedError
from keiki.store import Database

MAX_PER_TEAM = 10_000
MIN_BYTES, MAX_BYTES = 16 << 20, 1 << 40
AUTOMATIC_BYTES = 2 << 30
"""The size of a volume that its first mount creates."""
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


class VolumeNotFoundError(NotFoundError):
    pass


class VolumeExistsError(ConflictError):
    pass


class VolumeInUseError(ConflictError):
    pass


@dataclass(frozen=True, kw_only=True)
class Volume:
    id: str
    team_id: str
    name: str
    size: int
    created_at: float
    token_key: str = field(repr=False)


class Volumes:
    def __init__(
        self,
        database: Database,
        store: VolumeStore,
        instances: Mapping[str, Instance],
        gate: Gate,
        tasks: Tasks,
    ) -> None:
        self._catalog = Catalog(database, "volumes", Volume, MAX_PER_TEAM)
        self._store = store
        self._instances = instances
        self._gate = gate
        self._tasks = tasks
        self._changing: set[str] = set()
        self._promised: Counter[str] = Counter()
        """By team, the bytes that unfinished creates and grows add."""
        store.drop_unclaimed({volume.id for volume in self._catalog})

    async def create(self, caller: Principal, name: str, size: int) -> Volume:
        caller.require(Operation.CREATE)
        check_range("a volume's size in bytes", size, MIN_BYTES, MAX_BYTES)
        return await self._add(caller, name, size, lambda new: self._store.create(new, size))

    async def clone(self, caller: Principal, source: Volume, name: str) -> Volume:
        caller.require(Operation.CREATE, Operation.READ)
        return await self._add(
            caller, name, source.size, lambda new: self._store.clone(source.id, new)
        )

    async def grow(self, caller: Principal, volume: Volume, size: int) -> Volume:
        caller.require(Operation.CREATE)
        check_range("a volume's new size in bytes", size, volume.size + 1, MAX_BYTES)

        async def work() -> Volume:
            with self._detached(volume, "grown"), self._space(caller.team, size - volume.size):
                await self._store.grow(volume.id, size)
                await self._catalog.put(grown := replace(volume, size=size))
            return grown

        return await self._tasks.finish(work())

    async def delete(self, caller: Principal, volume: Volume) -> None:
        caller.require(Operation.DELETE)

        async def work() -> None:
            with self._detached(volume, "deleted"):
                await self._store.delete(volume.id)  # First, so that it frees a full disk.
                await self._catalog.delete(volume)

        await self._tasks.finish(work())

    def by_id(self, caller: Principal, volume_id: str) -> Volume:
        if volume := self._catalog.of_team(caller.team.id).get(volume_id):
            return volume
        raise VolumeNotFoundError(f"Volume {volume_id!r:.150} was not found")

    def by_name(self, caller: Principal, name: str) -> Volume:
        if volume := self._named(caller, name):
            return volume
        raise VolumeNotFoundError(f"Volume {name!r:.150} was not found")

    def all(self, caller: Principal) -> list[Volume]:
        caller.require(Operation.READ)
        return sorted(self._catalog.of_team(caller.team.id).values(), key=lambda v: v.name)

    def holders(self) -> dict[str, list[Sandbox]]:
        """By volume ID, the sandboxes that have it, paused ones included."""
        found = defaultdict(list)
        for instance in self._instances.values():
            for mount in instance.sandbox.mounts:
                found[mount.volume_id].append(instance.sandbox)
        return found

    # Content

    def token(self, caller: Principal, volume: Volume) -> str:
        """It opens this volume only, and carries the caller's policy as long as the key lasts."""
        return _token(volume, caller.key_id)

    def enter(self, volume_id: str, token: str | None, operation: Operation) -> Files:
        if not token:
            raise UnauthenticatedError("the volume's token is missing")
        if (volume := self._catalog.get(volume_id)) is None:
            raise VolumeNotFoundError(f"Volume {volume_id!r:.150} was not found")
        key_id = token.rpartition(".")[0]
        if not (token.isascii() and same_secret(token, _token(volume, key_id))):
            raise UnauthenticatedError("the volume's token is not valid")
        self._gate.holder(key_id).require(operation)
        return self._store.files(volume.id)

    # Mounts

    async def resolve(
        self, caller: Principal, mounts: Sequence[VolumeMount]
    ) -> tuple[VolumeMount, ...]:
        """The mounts with their volumes' IDs. An exclusive one creates a missing volume."""
        resolved = []
        for mount in checked_mounts(mounts):
            if not (volume := self._named(caller, mount.name)):
                if not mount.exclusive:
                    raise InvalidError(f"Volume {mount.name!r:.150} was not found")
                try:
                    volume = await self.create(caller, mount.name, AUTOMATIC_BYTES)
                except VolumeExistsError:
                    volume = self.by_name(caller, mount.name)
            resolved.append(replace(mount, volume_id=volume.id))
        return tuple(resolved)

    def require_free(self, mounts: Sequence[VolumeMount]) -> None:
        """The sandbox that gets these must be registered before the next wait."""
        holders = self.holders() if mounts else {}
        for mount in mounts:
            if mount.volume_id in self._changing or not self._catalog.get(mount.volume_id):
                raise VolumeInUseError(f"Volume {mount.name!r} is being grown or deleted")
            for holder in holders.get(mount.volume_id, ()):
                if mount.exclusive or any(
                    held.exclusive and held.volume_id == mount.volume_id for held in holder.mounts
                ):
                    raise VolumeInUseError(
                        f"Volume {mount.name!r} is in use by sandbox {holder.id!r}"
                    )

    def _named(self, caller: Principal, name: str) -> Volume | None:
        volumes = self._catalog.of_team(caller.team.id).values()
        return next((volume for volume in volumes if volume.name == name), None)

    async def _add(
        self, caller: Principal, name: str, size: int, make: Callable[[str], Awaitable[None]]
    ) -> Volume:
        if not _NAME.fullmatch(name):
            raise InvalidError("A volume's name takes 1 to 128 letters, digits, '-' and '_'")
        volume = Volume(
            id=new_id(),
            team_id=caller.team.id,
            name=name,
            size=size,
            created_at=time.time(),
            token_key=new_token(),
        )

        def require_place() -> None:
            if self._named(caller, name):
                raise VolumeExistsError(f"There is already a volume {name!r}")
            self._catalog.require_room(caller.team.id)

        async def work() -> Volume:
            require_place()
            with self._space(caller.team, size):
                await make(volume.id)
                try:
                    async with self._catalog.lock:
                        require_place()
                        await self._catalog.put(volume)
                except Exception:
                    await self._store.delete(volume.id)
                    raise
            self._store.claim(volume.id)
            return volume

        return await self._tasks.finish(work())

    @contextmanager
    def _space(self, team: Team, size: int) -> Iterator[None]:
        if team.max_volume_mib:
            taken = self._promised[team.id]
            taken += sum(volume.size for volume in self._catalog.of_team(team.id).values())
            if taken + size > team.max_volume_mib << 20:
                raise TeamLimitError(
                    f"The team's volumes may add up to {team.max_volume_mib} MiB. "
                    f"They have {taken >> 20}, and this takes {size >> 20} more"
                )
        self._promised[team.id] += size
        try:
            yield
        finally:
            self._promised[team.id] -= size

    @contextmanager
    def _detached(self, volume: Volume, action: str) -> Iterator[None]:
        if volume.id in self._changing or self._catalog.get(volume.id) != volume:
            raise VolumeInUseError(f"Volume {volume.name!r} is being grown or deleted")
        if holders := self.holders().get(volume.id):
            raise VolumeInUseError(
                f"Volume {volume.name!r} cannot be {action} while sandbox {holders[0].id!r} has it"
            )
        self._changing.add(volume.id)
        try:
            yield
        finally:
            self._changing.remove(volume.id)


def _token(volume: Volume, key_id: str) -> str:
    return f"{key_id}.{hmac.digest(volume.token_key.encode(), key_id.encode(), 'sha256').hex()}"
