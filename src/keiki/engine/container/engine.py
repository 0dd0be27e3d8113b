"""The container engine's front."""

import asyncio
import logging
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from keiki.engine.container import disk_report, linux, manifest, metrics, self_test, survivors
from keiki.engine.container.berth import Berth
from keiki.engine.container.boot import boot
from keiki.engine.container.brake import Brake
from keiki.engine.container.checkpoint import ContainerCheckpoint
from keiki.engine.container.host import Host
from keiki.engine.container.machine import ContainerMachine
from keiki.engine.container.manifest import Manifest
from keiki.engine.container.pool import Pool, new_name
from keiki.engine.container.restore import Parking, restore
from keiki.engine.container.seed import Seed
from keiki.engine.container.spares import Spares
from keiki.engine.container.survivors import Trace
from keiki.engine.container.threads import in_thread, to_completion
from keiki.engine.container.trees import LayerTrees
from keiki.engine.container.volume_images import VolumeImages
from keiki.engine.interface import Checkpoint, DiskUse, Fate, HostMemory, Resources, Wiring
from keiki.engine.volumes import Mount
from keiki.errors import EngineError, HostError
from keiki.toolchain import Criu, Runtime

# Raise it when a change to launcher.py, seccomp.py or guest_mounts.py should reach templates.
_BOOT_REVISION = 4
# A restore spends much of its time waiting for the kernel's grace periods, not on a core.
_STARTS_PER_CORE = 6
_SELF_TEST_SIZE = Resources(cpus=1, memory_mib=256, disk_mib=64)

_log = logging.getLogger(__name__)


def isolate_mounts() -> None:
    """Keep the pool's mount off the host. Call it before the process has a second thread."""
    try:
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount(None, "/", flags=linux.MS_REC | linux.MS_SLAVE)
    except OSError as error:
        raise HostError(
            f"Cannot make a mount namespace: {error.strerror}",
            hint="Run as root, on the host or in a privileged container.",
        ) from error


class ContainerEngine:
    """With `plain`, CRIU runs as it is shipped: the baseline of the benchmark."""

    _host: Host
    trees: LayerTrees

    def __init__(
        self, data_dir: Path, criu: Criu, runtime: Runtime, *, plain: bool = False, spares: int = 0
    ) -> None:
        self._data_dir = data_dir.absolute()
        self._make_host = lambda: Host(self._data_dir, criu, runtime, plain=plain)
        self._is_baseline = plain
        self.boot_version = f"{_BOOT_REVISION}-{runtime.digest}-{criu.version}"
        self._checkpoints: set[ContainerCheckpoint] = set()
        self._machines: set[ContainerMachine] = set()
        self._fates: dict[str, Fate] = {}
        self._spares = Spares(spares, lambda c, size, park: self._start(c, size, None, (), park))
        self._starting = asyncio.Semaphore(_STARTS_PER_CORE * len(os.sched_getaffinity(0)))

    async def open(
        self, keep: Collection[str], traces: Collection[str] = (), trees: Collection[str] = ()
    ) -> dict[str, Checkpoint]:
        if keep:
            Pool(self._data_dir).require_present()
        self._host = await to_completion(in_thread(self._make_host), lambda host: host.close())
        self.trees = LayerTrees(self._host.layers)
        for tree in trees:
            self.trees.hold(tree)
        try:
            kept = await to_completion(self._reload(keep, traces))
            await self._prove_sharing()
        except BaseException:
            await self.close()
            raise
        return kept

    def claim(self, trace: str) -> Fate:
        return self._fates.pop(trace)

    async def close(self) -> None:
        await to_completion(self._close())

    def memory(self) -> HostMemory:
        return self._host.headroom.read()

    def guarding_memory(
        self, budget: int | None, on_short: Callable[[], None]
    ) -> AbstractContextManager[object]:
        self._host.headroom.budget, self._host.headroom.guarded = budget, True
        return closing(Brake(self._host.cgroup, on_short))

    def shed_memory(self) -> int:
        self._spares.clear()
        before = sum(checkpoint.resident_bytes for checkpoint in self._checkpoints)
        for checkpoint in list(self._checkpoints):
            checkpoint.evict()
        return before - sum(checkpoint.resident_bytes for checkpoint in self._checkpoints)

    def free_disk_bytes(self) -> int:
        return self._host.pool.free_bytes()

    async def disk(self, only: Collection[object] | None = None) -> DiskUse:
        return await disk_report.measure(self._host, self._checkpoints, self._machines, only)

    async def import_root(self, root: Path) -> ContainerCheckpoint:
        return await to_completion(self._import_root(root), ContainerCheckpoint.release)

    async def files_of(self, checkpoint: Checkpoint) -> ContainerCheckpoint:
        assert isinstance(checkpoint, ContainerCheckpoint)
        with checkpoint.used():
            work = self._of_layers(checkpoint.manifest.layers)
            return await to_completion(work, ContainerCheckpoint.release)

    @property
    def volumes(self) -> VolumeImages:
        return self._host.volumes

    async def start(
        self,
        checkpoint: Checkpoint,
        resources: Resources,
        wiring: Wiring | None = None,
        mounts: Sequence[Mount] = (),
    ) -> ContainerMachine:
        assert isinstance(checkpoint, ContainerCheckpoint)
        with checkpoint.used():
            if checkpoint.is_template and checkpoint.has_memory and not mounts:
                self._host.pool.require_room()
                taking = self._spares.take(checkpoint, resources, wiring)
                if spare := await to_completion(taking, lambda m: m.kill() if m else None):
                    return spare
            async with self._starting:
                work = self._start(checkpoint, resources, wiring, mounts)
                return await to_completion(work, ContainerMachine.kill)

    async def _start(
        self,
        checkpoint: ContainerCheckpoint,
        resources: Resources,
        wiring: Wiring | None,
        mounts: Sequence[Mount],
        parking: Parking | None = None,
    ) -> ContainerMachine:
        host = self._host
        berth = Berth(host, checkpoint, resources)
        berth.mounts = mounts
        phase = "restore" if checkpoint.has_memory else "boot"
        try:
            zygote = await checkpoint.load()
            with nullcontext() if parking else metrics.PHASE_SECONDS.labels(phase).time():
                await in_thread(berth.build)
                if memory := checkpoint.manifest.memory:
                    with host.headroom.taking(0 if self._is_baseline else memory.plain_bytes):
                        first = await restore(host, berth, zygote, wiring, parking)
                else:
                    first = await boot(host, berth, wiring)
        except BaseException as error:
            await berth.clear()
            if isinstance(error, OSError):
                raise host.pool.explain(error, f"{phase} the sandbox") from error
            raise
        in_thread(berth.leave_namespace)
        return self._watch(berth, *first)

    def _watch(self, berth: Berth, pid: int, pidfd: int) -> ContainerMachine:
        machine = ContainerMachine(self._host, self._checkpoints, berth, pid, pidfd)
        self._machines.add(machine)
        machine.cleared.add_done_callback(lambda _: self._machines.remove(machine))
        return machine

    async def _import_root(self, root: Path) -> ContainerCheckpoint:
        host = self._host
        layer = host.layers.reserve()
        try:
            host.pool.require_room()
            await in_thread(host.layers.import_root, layer, root)
            return await self._of_layers((layer,))
        finally:
            host.layers.drop([layer])

    async def _of_layers(self, layers: tuple[str, ...]) -> ContainerCheckpoint:
        host, name = self._host, new_name()
        (folder := host.pool.checkpoints / name).mkdir(0o711)
        seed = await in_thread(Seed.empty, host.layers.files(layers[0]), folder / "seed")
        return ContainerCheckpoint(host, self._checkpoints, name, Manifest(layers), seed)

    async def _reload(self, keep: Collection[str], texts: Collection[str]) -> dict[str, Checkpoint]:
        host = self._host
        traces = {text: Trace.decode(text) for text in texts}
        pidfds = await in_thread(survivors.find, host, traces.values())
        found: dict[str, ContainerCheckpoint] = {}
        folders = list(host.pool.checkpoints.iterdir())
        manifests = await in_thread(lambda: [manifest.read(folder) for folder in folders])
        for folder, described in zip(folders, manifests, strict=True):
            if described or folder.name in keep:  # one with no layers is refused as damaged
                found[folder.name] = ContainerCheckpoint(
                    host, self._checkpoints, folder.name, described or Manifest(()), stored=True
                )
            else:
                host.pool.discard(folder)
        for checkpoint in found.values():
            hinted = (found[name] for name in checkpoint.manifest.ancestors if name in found)
            checkpoint.set_parent(next(hinted, None))
        endings = {c.manifest.end_of: c for c in found.values() if c.id not in keep}
        for text, trace in traces.items():
            if trace.name in pidfds:
                self._fates[text] = Fate("", self._adopt(trace, pidfds[trace.name], found))
            else:
                self._fates[text] = Fate(trace.cause_of_loss, stopped_in=endings.get(trace.name))
        handed_over = {fate.stopped_in for fate in self._fates.values()}
        for name, checkpoint in list(found.items()):
            if checkpoint.is_lost or name not in keep:
                del found[name]
                if checkpoint not in handed_over:
                    checkpoint.release()
        for name in set(os.listdir(host.pool.machines)) - pidfds.keys():
            host.layers.pins.retire(host.pool.machines / name, host.pool.machines / name / "upper")
        host.layers.pins.wanted = self._origins_in_use
        host.headroom.shed = self.shed_memory
        if all(checkpoint.manifest.layers for checkpoint in found.values()):
            host.layers.discard_unused()
            memories = (checkpoint.manifest.memory for checkpoint in self._checkpoints)
            mapped = {machine.runtime for machine in self._machines}
            host.discard_runtimes_except(mapped | {memory.runtime for memory in memories if memory})
        return dict(found)

    def _adopt(
        self, trace: Trace, pidfd: int, origins: dict[str, ContainerCheckpoint]
    ) -> ContainerMachine:
        if trace.origin not in origins:
            origins[trace.origin] = ContainerCheckpoint(
                self._host, self._checkpoints, trace.origin, trace.origin_manifest
            )
            origins[trace.origin].is_lost = True
        berth = Berth(self._host, origins[trace.origin], trace.resources, trace.name)
        berth.adopt(trace.first_id)
        machine = self._watch(berth, trace.pid, pidfd)
        machine.runtime = trace.runtime
        machine.leave()  # So that a daemon that fails to start does it no harm.
        return machine

    def _origins_in_use(self) -> set[bytes]:
        """Call it on a worker thread."""
        checkpoints, machines = self._checkpoints.copy(), self._machines.copy()
        adopted = (machine.berth.upper.origins() for machine in machines if machine.berth.adopted)
        return set().union(*(checkpoint.origins() for checkpoint in checkpoints), *adopted)

    async def _prove_sharing(self) -> None:
        """The zygote relies on CRIU's internals, so a CRIU that fails this runs without it."""
        try:
            await self._self_test()
        except EngineError as error:
            if self._host.plain:
                version = self._host.criu.version
                raise HostError(
                    f"CRIU {version} does not work on this host: {error}", hint="Run: keiki doctor"
                ) from error
            self._host.plain = True
            await self._prove_sharing()
            _log.warning("Forks will not share memory, since the self-test failed: %s", error)

    async def _self_test(self) -> None:
        (nothing := self._host.scratch / "empty").mkdir(exist_ok=True)
        checkpoints, machines = [await self.import_root(nothing)], []
        try:
            machines.append(await self.start(checkpoints[0], _SELF_TEST_SIZE))
            checkpoints.append(await machines[0].capture())
            machines.append(await self.start(checkpoints[1], _SELF_TEST_SIZE))
            if not self._host.plain:
                self_test.require_sharing(checkpoints[1], machines[1])
        finally:
            for checkpoint in checkpoints:
                checkpoint.release()
            for machine in machines:
                await machine.kill()

    async def _close(self) -> None:
        await self._spares.close()
        for machine in list(self._machines):
            if machine.left:
                await machine.let_go()
            else:
                machine.end("the server stopped")
        await asyncio.gather(*(m.cleared for m in self._machines), return_exceptions=True)
        await self._host.layers.settle()
        for checkpoint in self._checkpoints:
            checkpoint.close()
        self._checkpoints.clear()
        await in_thread(self._host.close)
