"""What the core asks of an engine.

A machine is a running guest. A checkpoint is a machine's files, and usually its memory and
processes, at one instant. Every call is made on the event loop. A cancelled call first lets its
work finish or unwinds it, so it leaves no frozen source and no half-made machine.
"""

import socket
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from keiki.engine.trees import Trees
from keiki.engine.volumes import Hold, Mount, VolumeStore
from keiki.errors import CapacityError

CRITICAL_SHARE = 0.75
"""With less than this part of the reserve left, sandboxes that grow have to be stopped."""


def reserve_of(total: int) -> int:
    """The memory that is kept free, for sandboxes to grow into until they can be parked."""
    return min(total // 8, max(2 << 30, total // 32))


class NoHeadroomError(CapacityError):
    def __init__(self, lacking_bytes: int) -> None:
        super().__init__(
            f"The host lacks {-(-lacking_bytes >> 20)} MiB of memory to hold the sandbox's pages",
            hint="Kill or pause a sandbox.",
        )
        self.lacking_bytes = lacking_bytes


@dataclass(frozen=True)
class Resources:
    """A machine's limits. Memory covers inherited and private pages together."""

    cpus: int
    memory_mib: int
    disk_mib: int
    max_processes: int = 4096


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    memory_bytes: int
    cache_bytes: int
    disk_bytes: int
    oom_kills: int


@dataclass(frozen=True)
class HostMemory:
    """In bytes, under the tightest limit that covers the machines."""

    total: int
    available: int
    used: int
    """By machines and checkpoints, with a shared page counted once."""
    shared: int
    """The part of that which came from checkpoints."""


@dataclass(frozen=True)
class DiskUse:
    used: int
    free: int
    own: Mapping[object, int]
    """For each checkpoint and machine, the bytes that it shares with no other."""


Wiring = Callable[[int], Awaitable[None]]
"""Gives a new machine its links. It gets a descriptor of the machine's network namespace, open for
the call only, in which loopback is up and the guest has not yet run or reopened a socket."""


class Checkpoint(Protocol):
    """Owned by whoever got it from the engine, until `release`."""

    is_template: bool
    """Set by the owner. The engine may then restore machines of it before they are asked for."""

    @property
    def id(self) -> str: ...

    @property
    def tree(self) -> str:
        """The name of its files, for `Engine.trees`."""

    @property
    def may_have_connections(self) -> bool:
        """False if it surely holds no open TCP connection."""

    @property
    def has_memory(self) -> bool:
        """False if it holds files only, so that a machine made from it boots afresh."""

    @property
    def memory_bytes(self) -> int:
        """All that a machine made from it starts with, shared or not."""

    @property
    def resident_bytes(self) -> int:
        """Host memory held now for machines to share, less what an ancestor already holds."""

    @property
    def holds(self) -> Sequence[Hold]:
        """A start needs these volumes among its mounts, and raises ConflictError if what is held
        has gone, or has changed under a writer."""

    async def store(self) -> None:
        """Make it survive a restart and a host crash. Does nothing the second time."""

    async def verify(self) -> None:
        """Raises EngineError if it is damaged or needs another CPU, as a start from it would."""

    def release(self) -> None:
        """Give it up, stored or not. Machines made from it go on; its space returns with theirs."""


class Machine(Protocol):
    on_event: Callable[[str], None]
    """Set by the owner. Told in a sentence when a limit acts, such as an out-of-memory kill."""

    @property
    def trace(self) -> str:
        """What `Engine.open` needs to find it again, under another daemon."""

    def leave(self) -> None:
        """Let it run on after the engine closes."""

    async def rewire(self, wiring: Wiring) -> None:
        """Call `wiring` for a machine that is already running."""

    def connect_agent(self) -> socket.socket:
        """A new non-blocking connection to the guest agent. Raises OSError if none listens."""

    def open_socket(self, family: socket.AddressFamily, kind: socket.SocketKind) -> socket.socket:
        """A new non-blocking socket on the guest's network, to dial the guest's own loopback."""

    def set_hostname(self, name: str) -> None:
        """The guest may not change its own, so the engine does."""

    async def capture(
        self, *, memory: bool = True, stop: bool = False, keep_locks_on: Collection[str] = ()
    ) -> Checkpoint:
        """Take a checkpoint. One call at a time, with no connection to the agent open.

        With `stop`, the checkpoint is stored and the machine ends without running again.
        It raises ConflictError if a file is locked on one of the volumes `keep_locks_on`.
        On that, EngineError or CapacityError the machine is still running, and nothing is kept.
        """

    async def usage(self) -> Usage: ...

    def oom_kills(self) -> list[float]:
        """The latest times, up to this moment, when its memory limit was seen to kill a process."""

    def private_bytes(self) -> int:
        """The memory that its end would free. Raises OSError once it has ended."""

    def bytes_to_resume(self) -> int:
        """`private_bytes`, less inherited pages that it has rewritten or freed."""

    def is_working(self) -> bool:
        """Whether it has used more than a trickle of CPU in about the last second."""

    def hold(self) -> Callable[[], None]:
        """Keep it from running. Not during a capture. What is returned undoes this hold only."""

    def release(self) -> bool:
        """Undo any hold, and say whether there was one. Only a capture with `stop` can bear it."""

    async def kill(self) -> None:
        """Return once no process is left. Safe to repeat, and during a capture, which fails."""

    async def wait(self) -> str:
        """Return why the machine ended, in a sentence. The engine cleans up after it."""


@dataclass(frozen=True)
class Fate:
    """What became of a machine that an earlier daemon left."""

    cause: str
    """Why it is gone, if it is neither of the below."""
    machine: Machine | None = None
    """It still runs, and is already left to run on."""
    stopped_in: Checkpoint | None = None
    """It ended in a capture with `stop`."""


class Engine(Protocol):
    async def open(
        self, keep: Collection[str], traces: Collection[str] = (), trees: Collection[str] = ()
    ) -> dict[str, Checkpoint]:
        """Start up. Returns the stored checkpoints named in `keep`, and deletes all others.

        Kills the machines of an earlier daemon, except those in `traces`. Holds `trees`.
        """

    def claim(self, trace: str) -> Fate:
        """Call once for each of the traces that `open` was given."""

    async def close(self) -> None:
        """Kill every machine that was not left to run on, and free the host.

        Stored checkpoints that were not released stay.
        """

    def memory(self) -> HostMemory: ...

    def guarding_memory(
        self, budget: int | None, on_short: Callable[[], None]
    ) -> AbstractContextManager[object]:
        """No checkpoint is loaded past `budget`, or restored while the host's memory is critical.

        Whenever it turns so, or falls further, every machine stops until `on_short` has returned.
        """

    def shed_memory(self) -> int:
        """Free the memory of stored checkpoints that nothing uses, and say how much."""

    async def disk(self, only: Collection[object] | None = None) -> DiskUse:
        """`only` names the checkpoints and machines to measure."""

    @property
    def trees(self) -> Trees: ...

    def free_disk_bytes(self) -> int: ...

    async def import_root(self, root: Path) -> Checkpoint:
        """A checkpoint of files only, copied from a root file system."""

    async def files_of(self, checkpoint: Checkpoint) -> Checkpoint:
        """A new checkpoint with the files of this one, and no memory."""

    @property
    def volumes(self) -> VolumeStore: ...

    async def start(
        self,
        checkpoint: Checkpoint,
        resources: Resources,
        wiring: Wiring | None = None,
        mounts: Sequence[Mount] = (),
    ) -> Machine:
        """A running machine whose agent is listening: a restore, or a boot from files only.

        Call it many times at once for a fan-out; the engine bounds its own parallelism.
        On EngineError or CapacityError nothing is left behind.
        """

    @property
    def boot_version(self) -> str:
        """Changes when a boot would give a different guest, so that templates are rebuilt."""
