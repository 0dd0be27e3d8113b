"""What the host sets aside for one machine: user IDs, a control group and a root file system."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from keiki.engine.container import meminfo
from keiki.engine.container.cgroups import Cgroup
from keiki.engine.container.checkpoint import ContainerCheckpoint
from keiki.engine.container.host import Host
from keiki.engine.container.id_ranges import IdRange
from keiki.engine.container.pool import new_name
from keiki.engine.container.threads import in_thread
from keiki.engine.container.upper import Upper
from keiki.engine.container.write_tracking import WriteTracker
from keiki.engine.interface import Resources
from keiki.engine.volumes import Mount


class Berth:
    def __init__(
        self, host: Host, origin: ContainerCheckpoint, resources: Resources, name: str = ""
    ) -> None:
        self.name = name or new_name()
        self.first_id = 0
        self.adopted = False
        self.origin = origin
        self.resources = resources
        self.mounts: Sequence[Mount] = ()
        self.cgroup: Cgroup = host.cgroup.child(self.name)
        self.folder: Path = host.pool.machines / self.name
        self.upper = Upper(self.folder, origin.manifest.layers, host.layers)
        self.write_tracker = WriteTracker()
        self.unsuitable_areas: set[tuple[int, int, int]] = set()
        """The guest's mappings that no zygote can hold, by pid, start and size."""
        self._host = host
        self._ids: IdRange | None = None
        self._namespace: int | None = None
        origin.use()

    @property
    def ids(self) -> IdRange:
        assert self._ids
        return self._ids

    @property
    def owner(self) -> int:
        """The host user that the guest's namespaces belong to. Plain CRIU can only be root."""
        return 0 if self._host.plain else self.first_id

    @property
    def meminfo(self) -> Path:
        """Named after the ID range, so that the next machine reuses it."""
        return self._host.pool.meminfo / str(self.first_id)

    @property
    def namespace(self) -> int:
        """The mount namespace in which the guest is made. Open until `leave_namespace`."""
        assert self._namespace is not None
        return self._namespace

    def build(self) -> None:
        """Call on a worker thread."""
        self._host.pool.require_room()
        self._ids = self._host.id_ranges.take()
        self.first_id = self._ids.first
        os.mkdir(self.folder, 0o700)
        quotas, limit = self._host.quotas, self.resources.disk_mib << 20
        with quotas.assigning(self.folder, self.first_id, limit) if quotas else nullcontext():
            self.upper.create(self.origin.seed)
        meminfo.create(self.meminfo, self.resources.memory_mib << 20)
        self.cgroup.create(self.resources)
        self._namespace = self._host.jail.with_root(
            self.origin.manifest.layers, self.name, self.ids
        )

    def adopt(self, first_id: int) -> None:
        """In place of `build`, for a berth that an earlier daemon built."""
        self.first_id, self.adopted = first_id, True
        self._host.id_ranges.adopt(first_id)

    def leave_namespace(self) -> None:
        """Call on a worker thread: taking a mount namespace apart waits for the kernel."""
        namespace, self._namespace = self._namespace, None
        if namespace is not None:
            os.close(namespace)

    async def clear(self) -> None:
        """Kill whatever runs in it, and give everything back."""
        await in_thread(self._take_apart)
        if self.adopted:  # which of its inodes it lent is not known
            self._host.layers.pins.retire(self.folder, self.upper.files)
        self._host.layers.pins.review()
        self.upper.release()
        self.origin.end_use()

    def _take_apart(self) -> None:
        self.cgroup.destroy()
        self.write_tracker.close()
        self.leave_namespace()
        self.upper.pin_borrowed()
        if not self.adopted:
            self._host.pool.discard(self.folder)
        if self._ids:
            self._host.id_ranges.give_back(self._ids)
        elif self.adopted:
            self._host.id_ranges.end_adoption(self.first_id)
