"""What uses the host's memory and disk, over all teams. For the operator."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from keiki.core.instance import Instance
from keiki.core.snapshots import Stored
from keiki.engine.interface import Engine


@dataclass(frozen=True)
class Item:
    """Its bytes are those that it shares with nothing else."""

    kind: str
    id: str
    team: str
    state: str
    memory_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class UsageReport:
    memory_used_bytes: int
    memory_shared_bytes: int
    memory_available_bytes: int
    disk_used_bytes: int
    disk_free_bytes: int
    items: list[Item]


async def report(
    engine: Engine,
    instances: Iterable[Instance],
    snapshots: Iterable[Stored],
    team_name: Callable[[str], str],
) -> UsageReport:
    disk, memory = await engine.disk(), engine.memory()
    items, unclaimed = [], dict(disk.own)
    for instance in instances:
        sandbox, held, own = instance.sandbox, 0, 0
        if instance.guest:
            own = unclaimed.pop(instance.guest[0], 0)
            with suppress(OSError):
                held = instance.guest[0].private_bytes()
        elif instance.saved:
            checkpoint = instance.saved.checkpoint
            held, own = checkpoint.resident_bytes, unclaimed.pop(checkpoint, 0)
        state = "parked" if sandbox.parked else sandbox.state.value
        items.append(Item("sandbox", sandbox.id, team_name(sandbox.team_id), state, held, own))
    for stored in snapshots:
        snapshot, checkpoint = stored.snapshot, stored.held.checkpoint
        held, own = checkpoint.resident_bytes, unclaimed.pop(checkpoint, 0)
        team = team_name(snapshot.team_id) if snapshot.team_id else ""
        kind = "snapshot" if team else "template"
        items.append(Item(kind, snapshot.id, team, "loaded" if held else "stored", held, own))
    items.append(Item("other", "builds, origins", "", "", 0, sum(unclaimed.values())))
    items.sort(key=lambda item: -(item.memory_bytes + item.disk_bytes))
    return UsageReport(memory.used, memory.shared, memory.available, disk.used, disk.free, items)
