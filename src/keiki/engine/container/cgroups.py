"""Control groups, in the v1 and v2 layouts."""

import errno
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from keiki.engine.container.linux import read_text, write_text
from keiki.engine.interface import Resources
from keiki.errors import EngineError, HostError

_MOUNT = "/sys/fs/cgroup"
_PERIOD_US = 100_000
_V1_CONTROLLERS = ("memory", "pids", "cpu", "cpuacct", "freezer")
_V2_CONTROLLERS = "+memory +pids +cpu"
_EMPTY_WITHIN_S = 30
_FROZEN_WITHIN_S = 10
# Eight fork bombs, each within its own limit, could take every PID of a default host.
_SHARE_OF_HOST_TASKS = 0.75


@dataclass(frozen=True)
class MemoryUse:
    """What was first touched in a group. Pages that it inherited are charged to their zygote."""

    anonymous: int
    shared: int
    cache: int

    @property
    def private(self) -> int:
        return self.anonymous + self.shared


class Cgroup:
    def __init__(self, folders: dict[str, str], *, unified: bool) -> None:
        self.folders = folders
        self._distinct = list(dict.fromkeys(folders.values()))
        self.unified = unified

    @classmethod
    def top(cls, name: str, earlier: dict[str, str] | None = None) -> "Cgroup":
        """The group that holds all machines of one data folder. `earlier` is where it was."""
        unified = os.path.exists(f"{_MOUNT}/cgroup.controllers")
        try:
            if unified:
                # A v2 group with processes can have no children, so ours cannot be the daemon's.
                top = cls(dict.fromkeys(_V1_CONTROLLERS, f"{_MOUNT}/{name}"), unified=True)
                top._make()
                for folder in _MOUNT, f"{_MOUNT}/{name}":
                    write_text(f"{folder}/cgroup.subtree_control", _V2_CONTROLLERS)
            else:
                own = {c: f"{_own_v1(c)}/{name}" for c in _V1_CONTROLLERS}
                kept = {c: path for c, path in (earlier or {}).items() if os.path.isdir(path)}
                top = cls(own | kept, unified=False)
                top._make()
            top._write("pids", "pids.max", int(_most_tasks() * _SHARE_OF_HOST_TASKS))
            top.thaw()  # An earlier daemon may have died with its brake on.
        except OSError as error:
            raise HostError(
                f"Cannot set up control groups: {error}",
                hint=f"Run as root, with the memory, pids and cpu controllers under {_MOUNT}.",
            ) from error
        return top

    def child(self, name: str) -> "Cgroup":
        folders = {controller: f"{folder}/{name}" for controller, folder in self.folders.items()}
        return Cgroup(folders, unified=self.unified)

    def names(self) -> set[str]:
        """Of the groups inside."""
        return {e.name for folder in self._distinct for e in os.scandir(folder) if e.is_dir()}

    def shelter(self, pid: int) -> None:
        """Make the group with no limits, and move in a process that must not wait for guests."""
        self._make()
        for controller in "memory", "pids":
            self._write(controller, "cgroup.procs", pid)
        if self.unified:
            self._write("cpu", "cpu.weight", 10000)

    def create(self, resources: Resources) -> None:
        self._make()
        memory, quota = resources.memory_mib << 20, resources.cpus * _PERIOD_US
        self._write("pids", "pids.max", resources.max_processes)
        if self.unified:
            self._write("cpu", "cpu.max", f"{quota} {_PERIOD_US}")
            self._write("memory", "memory.max", memory)
            optional = {"memory.swap.max": 0}
        else:
            self._write("cpu", "cpu.cfs_quota_us", quota)
            self._write("memory", "memory.limit_in_bytes", memory)
            # Version 1 counts TCP buffers apart, and only once they have a limit.
            optional = {f"memory.{kind}.limit_in_bytes": memory for kind in ("memsw", "kmem.tcp")}
        for name, value in optional.items():
            with suppress(FileNotFoundError):  # a kernel that does not account it
                self._write("memory", name, value)

    def entrances(self) -> list[str]:
        """The files that a process writes 0 to, to join."""
        # On v1 a thread that moves itself takes no global lock, and so waits for no grace period.
        name = "cgroup.procs" if self.unified else "tasks"
        return [f"{folder}/{name}" for folder in self._distinct]

    def members_file(self) -> str:
        return f"{self.folders['pids']}/cgroup.procs"

    def pids(self) -> list[int]:
        return [int(pid) for pid in self._read("pids", "cgroup.procs").split()]

    def threads(self) -> list[int]:
        name = "cgroup.threads" if self.unified else "tasks"
        return [int(thread) for thread in self._read("pids", name).split()]

    def memory(self) -> MemoryUse:
        stat = self._table("memory", "memory.stat")
        names = ("anon", "shmem", "file") if self.unified else _V1_MEMORY
        anonymous, shared, cache = (stat[name] for name in names)
        return MemoryUse(anonymous, shared, cache - shared)

    def oom_kills(self) -> int:
        name = "memory.events" if self.unified else "memory.oom_control"
        return self._table("memory", name)["oom_kill"]

    def has_reached(self, limit: int) -> bool:
        """Whether its own memory limit can be behind an out-of-memory kill."""
        if self.unified:
            return self._table("memory", "memory.events")["oom"] > 0
        return int(self._read("memory", "memory.max_usage_in_bytes")) > limit * 0.9

    def refused_forks(self) -> int:
        return self._table("pids", "pids.events")["max"]

    def cpu_seconds(self) -> float:
        if self.unified:
            return self._table("cpu", "cpu.stat")["usage_usec"] / 1e6
        return int(self._read("cpuacct", "cpuacct.usage")) / 1e9

    def start_freezing(self) -> None:
        self._write("freezer", *(("cgroup.freeze", 1) if self.unified else (_V1_FREEZER, "FROZEN")))

    @contextmanager
    def frozen(self) -> Iterator[None]:
        try:
            self.freeze()
            yield
        finally:
            self.thaw()

    def freeze(self) -> None:
        """Blocks until no process of the group runs."""
        deadline = time.monotonic() + _FROZEN_WITHIN_S
        self.start_freezing()
        name, done = ("cgroup.events", "frozen 1") if self.unified else (_V1_FREEZER, "FROZEN")
        while done not in self._read("freezer", name):
            if time.monotonic() > deadline:
                raise EngineError(f"The sandbox did not hold still within {_FROZEN_WITHIN_S} s")
            time.sleep(0.001)

    def thaw(self) -> None:
        with suppress(FileNotFoundError):
            self._write(
                "freezer", *(("cgroup.freeze", 0) if self.unified else (_V1_FREEZER, "THAWED"))
            )

    def destroy(self) -> None:
        """Kill whatever is left inside, and remove the group. Blocks until that is done."""
        self.thaw()  # on v1 a frozen process cannot die
        deadline = time.monotonic() + _EMPTY_WITHIN_S
        for folder in self._distinct:
            while not _try_remove(folder, insist=time.monotonic() > deadline):
                for pid in read_text(f"{folder}/cgroup.procs").split():
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                time.sleep(0.005)

    def _make(self) -> None:
        for folder in self._distinct:
            with suppress(FileExistsError):
                os.mkdir(folder)

    def _write(self, controller: str, name: str, value: int | str) -> None:
        write_text(f"{self.folders[controller]}/{name}", str(value))

    def _read(self, controller: str, name: str) -> str:
        return read_text(f"{self.folders[controller]}/{name}")

    def _table(self, controller: str, name: str) -> dict[str, int]:
        words = self._read(controller, name).split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))


_V1_FREEZER = "freezer.state"
_V1_MEMORY = ("total_rss", "total_shmem", "total_cache")


def _most_tasks() -> int:
    return min(int(read_text(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max"))


def _own_v1(controller: str) -> str:
    """Where the daemon is, so that the limits put on it cover its machines too."""
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            mount = Path(_MOUNT, controller).resolve(strict=True)
            own = mount / path.lstrip("/")
            return str(own if own.is_dir() else mount)  # a container mounts only its own part
    raise FileNotFoundError(errno.ENOENT, "no such controller", controller)


def _try_remove(folder: str, *, insist: bool) -> bool:
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno != errno.EBUSY or insist:
            raise
        return False
    return True
