"""The tree of a team's sandboxes and snapshots. Each hangs from its nearest living ancestor."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from keiki.core.errors import SandboxNotFoundError
from keiki.core.instance import Instance
from keiki.core.policy import Operation, Principal
from keiki.core.records import Snapshot
from keiki.core.sandbox import Sandbox
from keiki.core.snapshots import Snapshots, Stored
from keiki.core.states import State
from keiki.core.supervisor import Supervisor
from keiki.engine.interface import Checkpoint, Engine, Machine

_Member = Instance | Stored
_BETWEEN_YIELDS = 64


@dataclass(frozen=True)
class Node:
    record: Sandbox | Snapshot
    parent_id: str | None
    private_bytes: int
    shared_bytes: int
    disk_bytes: int | None


class Lineage:
    def __init__(self, engine: Engine, supervisor: Supervisor, snapshots: Snapshots) -> None:
        self._engine = engine
        self._supervisor = supervisor
        self._snapshots = snapshots

    async def nodes(self, caller: Principal, root: str | None, *, disk: bool) -> list[Node]:
        """Depth first, and the oldest sibling first."""
        caller.require(Operation.READ)
        members = {
            key: member
            for key, member in self._members(caller).items()
            if isinstance(member, Stored) or member.state is not State.STARTING
        }
        top = None if root is None else self._root_id(caller, root)
        children: dict[str | None, list[tuple[_Member, str | None]]] = defaultdict(list)
        waiting = []
        for member in sorted(members.values(), key=lambda each: -_record(each).created_at):
            record = _record(member)
            parent_id = next((each for each in record.ancestors if each in members), None)
            children[parent_id].append((member, parent_id))
            if record.id == top or top is parent_id is None:
                waiting.append((member, parent_id))
        ordered = []
        while waiting:
            member, parent_id = waiting.pop()
            ordered.append((member, parent_id, _holder(member)))
            waiting += children[_record(member).id]

        holders = {holder for _, _, holder in ordered}
        own = (await self._engine.disk(holders)).own if disk else None
        nodes = []
        for number, (member, parent_id, holder) in enumerate(ordered, 1):
            disk_bytes = None if own is None else own.get(holder, 0)
            nodes.append(Node(_record(member), parent_id, *await _memory(member), disk_bytes))
            if not number % _BETWEEN_YIELDS:
                await asyncio.sleep(0)
        return nodes

    async def kill(
        self, caller: Principal, root: str, *, keep_root: bool, snapshots: bool
    ) -> tuple[list[str], list[str]]:
        """The IDs of the sandboxes and snapshots that went. Forks under way go too."""
        caller.require(Operation.DELETE)
        top = self._root_id(caller, root)
        doomed = [
            member
            for key, member in self._members(caller).items()
            if top in _record(member).ancestors or (key == top and not keep_root)
        ]
        instances = [member for member in doomed if isinstance(member, Instance)]
        stored = [member for member in doomed if snapshots and isinstance(member, Stored)]
        known = [each.sandbox.id for each in instances if each.state is not State.STARTING]
        cause = f"the tree of {top} was killed by request"
        endings = [self._supervisor.end(instance, "killed", cause) for instance in instances]
        if stored:
            await self._snapshots.delete(stored)
        await asyncio.shield(asyncio.gather(*endings))
        return known, [each.snapshot.id for each in stored]

    def _members(self, caller: Principal) -> dict[str, _Member]:
        members: dict[str, _Member] = {
            key: instance
            for key, instance in self._supervisor.instances.items()
            if instance.sandbox.team_id == caller.team.id and not instance.gone
        }
        return members | {s.snapshot.id: s for s in self._snapshots.of_team(caller.team.id)}

    def _root_id(self, caller: Principal, reference: str) -> str:
        try:
            instance = self._supervisor.find(reference, caller.team.id)
        except SandboxNotFoundError:
            if stored := self._snapshots.find(caller.team, reference):
                return stored.snapshot.id
            raise
        instance.require_alive()
        return reference


def _record(member: _Member) -> Sandbox | Snapshot:
    return member.snapshot if isinstance(member, Stored) else member.sandbox


def _holder(member: _Member) -> Machine | Checkpoint | None:
    return member.guest[0] if isinstance(member, Instance) and member.guest else _kept(member)


def _kept(member: _Member) -> Checkpoint | None:
    held = member.held if isinstance(member, Stored) else member.saved
    return held.checkpoint if held else None


async def _memory(member: _Member) -> tuple[int, int]:
    """Private and shared."""
    if isinstance(member, Instance) and member.guest:
        with suppress(OSError):  # It has just ended.
            private = member.guest[0].private_bytes()
            if not member.samples:
                await member.take_sample()
            latest = member.samples.latest
            return private, max(latest.memory_bytes - private, 0) if latest else 0
    checkpoint = _kept(member)
    return checkpoint.resident_bytes if checkpoint else 0, 0
