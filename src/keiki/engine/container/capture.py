"""Makes a checkpoint of a running machine."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace

from keiki.engine.container import (
    criu_images,
    deleted_files,
    disk_use,
    dump_failure,
    guest_processes,
    limits,
    linux,
    mapped_locks,
    mending,
    metrics,
    moved_sockets,
    openssl_seeds,
    segments,
    staging,
    terminal_queues,
    terminals,
    unrestorable,
    volume_holds,
)
from keiki.engine.container.berth import Berth
from keiki.engine.container.checkpoint import ContainerCheckpoint
from keiki.engine.container.criu_rpc import CriuDiedError, CriuFailedError
from keiki.engine.container.dump import dump
from keiki.engine.container.guest_processes import GuestProcess
from keiki.engine.container.host import Host
from keiki.engine.container.live_memory import LiveMemory, Loaded, MissedAreasError
from keiki.engine.container.manifest import Manifest, Memory
from keiki.engine.container.pool import new_name
from keiki.engine.container.regions import Region
from keiki.engine.container.seed import Seed
from keiki.engine.container.threads import both, in_thread
from keiki.engine.container.zygote import Worker
from keiki.engine.interface import NoHeadroomError
from keiki.errors import EngineError

# The waits before each further try. Most failures are a state that a busy guest soon leaves.
_RETRY_SECONDS = (0.002, 0.01, 0.03, 0.1, 0.2, 0.4, 0.8)
# After these, a backlog is taken to last: copies get a reset or an overflow in its place.
_BACKLOG_SECONDS = (0.002, 0.01, 0.03, 0.1)

_log = logging.getLogger(__name__)


class _NeedsLockError(Exception):
    """The guest made a TCP connection just before a dump that does not lock its network."""


class _BacklogError(Exception):
    """The guest has yet to accept a connection or read a file event, which a dump would drop."""


class Capture:
    """Used once. With `stop`, the checkpoint is stored and `stop` awaited, all while frozen."""

    def __init__(
        self,
        host: Host,
        living: set[ContainerCheckpoint],
        berth: Berth,
        pid: int,
        runtime: str,
        stop: Callable[[], Awaitable[None]] | None,
        *,
        held: bool,
        keep_locks_on: Collection[str],
    ) -> None:
        self._held = held
        self._keep_locks_on = keep_locks_on
        self._host = host
        self._living = living
        self._berth = berth
        self._pid = pid
        self._runtime = runtime
        self._stop = stop
        self._name = new_name()
        self._hostname = guest_processes.hostname(pid)
        self._folder = host.pool.checkpoints / self._name
        self._images = self._folder / "images"
        self._lock_network = host.plain
        self._patience = list(_BACKLOG_SECONDS)
        self._notes = mending.Notes()
        self._processes: list[GuestProcess] = []
        self._files: tuple[tuple[str, ...], Seed] | None = None
        self._memory: LiveMemory | None = None
        self._result: ContainerCheckpoint | None = None

    async def of_files(self) -> ContainerCheckpoint:
        cgroup = self._berth.cgroup

        async def work() -> None:
            try:
                await in_thread(cgroup.freeze)
                processes = await in_thread(guest_processes.survey, cgroup.pids())
                mapped = {path for process in processes for path in process.shared_files()}
                await self._take_files(mapped, reopened=False)
                assert self._files
                await self._finish(Manifest(self._files[0]), None)
            finally:
                cgroup.thaw()

        return await self._run(work)

    async def with_memory(
        self, base: ContainerCheckpoint | None, alive: Callable[[], bool]
    ) -> ContainerCheckpoint:
        """`base` is in use by the caller, and the new checkpoint shares its pages."""
        loaded = Loaded(await self._host.empty_zygote())
        if base and (base.is_loaded or not self._stop):  # A pause can compare with its file.
            try:
                loaded = Loaded(await base.load(), base.regions)
            except NoHeadroomError:
                base = None
        if not self._host.plain:
            stopping = self._stop is not None
            self._memory = LiveMemory(self._berth, loaded, self._host.headroom, in_place=stopping)

        async def work() -> None:
            if self._memory:
                await self._memory.copy_ahead()
            waits = iter(_RETRY_SECONDS)
            while True:
                try:
                    return await self._dump(base)
                except _NeedsLockError:
                    self._lock_network = True
                except _BacklogError:
                    await asyncio.sleep(self._patience.pop(0))
                except MissedAreasError:
                    if next(waits, None) is None:
                        raise EngineError("The sandbox's mappings keep changing") from None
                except CriuFailedError as error:
                    self._host.pool.require_room()
                    if not alive() or (wait := next(waits, None)) is None:
                        cause = dump_failure.explain(error.errors, self._berth.cgroup.pids())
                        raise EngineError(f"The sandbox cannot be captured: {cause}") from None
                    _log.debug("A dump is tried again: %s", error)
                    await asyncio.sleep(wait)
                metrics.DUMP_RETRIES.inc()
                for part in self._images, self._folder / "seed":
                    await in_thread(shutil.rmtree, part, True)

        return await self._run(work)

    async def _run(self, work: Callable[[], Awaitable[None]]) -> ContainerCheckpoint:
        try:
            self._host.pool.require_room()
            self._folder.mkdir(0o711)
            await work()
        except BaseException as error:
            if self._memory:
                self._memory.close()
            if self._result:
                self._result.release()
            self._host.pool.discard(self._folder)
            if isinstance(error, OSError):
                raise self._host.pool.explain(error, "capture the sandbox") from error
            raise
        assert self._result
        return self._result

    async def _dump(self, base: ContainerCheckpoint | None) -> None:
        stopped, held, self._held = False, self._held, False

        async def when_dumped() -> None:
            nonlocal stopped
            written = await in_thread(criu_images.files_being_written, self._images)
            await in_thread(self._edit_frozen)
            await both(self._take_files(written), self._take_memory())
            if self._stop:
                await self._finish_dump(base)
                stopped = True

        self._lock_network = self._lock_network or guest_processes.has_connections(self._pid)
        try:
            with metrics.PHASE_SECONDS.labels("dump").time():
                await dump(
                    self._host,
                    self._berth,
                    self._pid,
                    self._folder,
                    lock_network=self._lock_network,
                    short_of_memory=self._stop is not None and self._is_short_of_memory(),
                    held=held,
                    when_frozen=self._when_frozen,
                    when_dumped=when_dumped,
                )
        except (CriuFailedError, CriuDiedError):
            if not stopped:  # CRIU cannot resume a guest that was stopped
                raise
        finally:
            if self._memory:
                await self._memory.settle()
        if not stopped:
            await self._finish_dump(base)

    def _is_short_of_memory(self) -> bool:
        """Whether the pages that CRIU writes may not all fit in the page cache."""
        return self._host.headroom.read().available < self._berth.cgroup.memory().private

    async def _when_frozen(self, worker: Worker) -> None:
        self._processes = await in_thread(guest_processes.survey, self._berth.cgroup.pids())
        await in_thread(limits.require_fit, self._berth)
        if not self._lock_network and guest_processes.has_connections(self._pid):
            raise _NeedsLockError
        self._notes = await in_thread(mending.take_notes, self._berth, self._processes)
        if self._patience and (
            self._notes.events
            or (self._lock_network and guest_processes.has_unowned_connections(self._pid))
        ):
            raise _BacklogError
        await in_thread(openssl_seeds.expire, self._processes)
        if self._memory:
            worker.skip(self._memory.start_copy(self._processes))

    def _edit_frozen(self) -> None:
        unrestorable.require_programs(self._processes)
        unrestorable.require_sessions(self._images, self._processes)
        deleted_files.rehome(self._images, root := f"/proc/{self._pid}/root")
        moved_sockets.follow(self._images, root, self._processes)
        terminals.name_real_devices(self._images, self._processes)
        self._notes.terminals = terminal_queues.collect(self._images, self._processes)

    async def _take_files(self, written: Collection[str], *, reopened: bool = True) -> None:
        self._files = await self._berth.upper.capture(
            f"/proc/{self._pid}/root", written, self._folder / "seed", reopened=reopened
        )

    async def _take_memory(self) -> None:
        if self._memory:
            await self._memory.finish_copy(self._images)

    async def _finish_dump(self, base: ContainerCheckpoint | None) -> None:
        assert self._files
        regions = tuple(self._memory.found.regions) if self._memory else ()
        locks_network = self._host.plain or (
            self._lock_network and criu_images.has_connections(self._images)
        )
        holds = await in_thread(
            volume_holds.collect, self._images, self._host.volumes, self._stop is not None
        )
        volume_holds.require_no_locks(holds, self._keep_locks_on)
        plain_bytes = await in_thread(self._edit_images, regions, locks_network)
        memory = Memory(
            self._host.criu.version,
            self._runtime,
            regions,
            self._memory.found.size if self._memory else 0,
            plain_bytes,
            locks_network,
            self._hostname,
            holds,
        )
        await self._finish(Manifest(self._files[0], memory), base)

    def _edit_images(self, regions: Sequence[Region], locks_network: bool) -> int:
        assert self._files
        criu_images.make_portable(self._images)
        seed = self._folder / "seed"
        if not self._host.plain and segments.move_to_seed(self._images, seed, self._disk_room):
            self._files = self._files[0], Seed(seed, self._files[1].borrowed)
        unrestorable.replace(self._images)
        mapped_locks.keep(self._images)
        mending.save(self._notes, self._images)
        if not self._host.plain:
            staging.hand_over(self._images, regions)
            criu_images.drop_cgroups(self._images)
            if self._lock_network and not locks_network:
                criu_images.set_network_lock(self._images, criu_images.LOCK_NOTHING)
        return criu_images.plain_bytes(self._images)

    def _disk_room(self) -> int:
        assert self._files
        top, *beneath = map(self._host.layers.files, self._files[0])
        used = disk_use.visible_bytes(top, disk_use.stack_of(tuple(beneath))) if beneath else 0
        return (self._berth.resources.disk_mib << 20) - used

    async def _finish(self, described: Manifest, base: ContainerCheckpoint | None) -> None:
        assert self._files
        if self._stop:
            described = replace(described, end_of=self._berth.name)
        result = ContainerCheckpoint(
            self._host, self._living, self._name, described, self._files[1]
        )
        self._result = result
        if self._memory:
            result.set_parent(base)
        if self._stop:
            await result.store(self._memory.found.contents if self._memory else ())
            if described.memory and not _is_traced(self._pid):
                raise EngineError("The sandbox was not paused, since its dump was killed")
            await self._stop()
        elif self._memory:
            loaded = self._memory.detach()
            result.zygote, result.resident_bytes = loaded.zygote, loaded.new_bytes


def _is_traced(pid: int) -> bool:
    """If not, CRIU has died, and the guest has run on while its pages were read."""
    return "\nTracerPid:\t0\n" not in linux.read_text(f"/proc/{pid}/status")
