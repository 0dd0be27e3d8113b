"""What all machines and checkpoints of one data folder share."""

import asyncio
import json
import logging
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from keiki.engine.container import guest_network, jail, linux
from keiki.engine.container.cgroups import Cgroup
from keiki.engine.container.headroom import Headroom
from keiki.engine.container.id_ranges import RUN_FOLDER, IdRanges
from keiki.engine.container.jail import Jail
from keiki.engine.container.layers import Layers
from keiki.engine.container.pool import Pool, new_name, run
from keiki.engine.container.quotas import Quotas
from keiki.engine.container.threads import in_thread
from keiki.engine.container.volume_images import VolumeImages
from keiki.engine.container.watcher import Watcher
from keiki.engine.container.zygote import Zygote
from keiki.toolchain import Criu, Runtime

HELPERS = "helpers"
"""The control group of zygotes and dumps, and so of the memory that machines share."""

_log = logging.getLogger(__name__)


class Host:
    """Make and close it on a worker thread."""

    def __init__(self, data_dir: Path, criu: Criu, runtime: Runtime, *, plain: bool) -> None:
        self.criu = criu
        self.runtime = runtime
        self.plain = plain
        """CRIU runs as it is shipped, and machines share no memory."""
        self.has_probed = False
        """CRIU's first run probes the kernel, nftables included, and notes what it found."""
        with ExitStack() as stack:
            self.pool = Pool(data_dir)
            self.pool.open()
            stack.callback(self.pool.close)
            self.layers = Layers(self.pool)
            self.quotas = Quotas.of(self.pool.machines)
            self.cgroup = stack.enter_context(_top_cgroup(data_dir))
            self.watcher = Watcher(self.cgroup, self.pool)
            self.headroom = Headroom(self.cgroup, self.cgroup.child(HELPERS))
            self._install_runtime()
            self.scratch = self.pool.shared / "scratch"
            """For what no restart needs."""
            self.scratch.mkdir(0o711, exist_ok=True)
            # Each restore rewrites its log here, which on the pool would start a write to the disk.
            linux.mount("scratch", self.scratch, "tmpfs", linux.MS_NOSUID, "mode=711")
            stack.callback(linux.unmount, self.scratch)
            self.id_ranges = IdRanges(self.scratch, self.cgroup.folders["pids"])
            stack.callback(self.id_ranges.close)
            (mount_point := self.scratch / "jail").mkdir()
            self.jail = Jail(self.pool, criu.root, mount_point)
            stack.callback(self.jail.close)
            self.volumes = VolumeImages(self.pool)
            stack.callback(self.volumes.close)
            self.network = guest_network.make_private()
            stack.callback(os.close, self.network)
            self._zygote, self._process = self._spawn_zygote()
            stack.callback(self._end_zygote)
            self.close = stack.pop_all().close
        self._respawning = asyncio.Lock()

    async def empty_zygote(self) -> Zygote:
        async with self._respawning:
            if not self._zygote.alive:
                _log.warning("The first zygote has died, and is started again")
                await in_thread(self._end_zygote)
                self._zygote, self._process = await in_thread(self._spawn_zygote)
        return self._zygote

    @property
    def first_zygote_pid(self) -> int:
        return self._process.pid

    def runtime_inside(self, digest: str) -> str:
        return self.jail.inside(self.pool.runtimes / digest)

    def discard_runtimes_except(self, used: set[str]) -> None:
        for digest in set(os.listdir(self.pool.runtimes)) - used - {self.runtime.digest}:
            self.pool.discard(self.pool.runtimes / digest)

    def _install_runtime(self) -> None:
        """Checkpoints have it mapped, so it has to outlast the cache that it came from."""
        if not (target := self.pool.runtimes / self.runtime.digest).exists():
            draft = self.pool.runtimes / new_name()
            run("cp", "--archive", "--reflink=auto", "--", self.runtime.root, draft)
            linux.sync_file_system(draft)
            draft.rename(target)

    def _spawn_zygote(self) -> tuple[Zygote, subprocess.Popen[bytes]]:
        # CRIU probes the kernel over loopback, and has no business on the host's network.
        with (
            linux.entered(self.network, linux.CLONE_NEWNET),
            linux.entered(self.jail.namespace, linux.CLONE_NEWNS),
        ):
            zygote, process = Zygote.spawn(self.criu.program, jail.LIBRARY, jail.STAND_INS)
        self.cgroup.child(HELPERS).shelter(process.pid)
        return zygote, process

    def _end_zygote(self) -> None:
        self._zygote.close()
        self._process.wait()


@contextmanager
def _top_cgroup(data_dir: Path) -> Iterator[Cgroup]:
    """It stays while it has machines. Its place is noted, as the next daemon may be elsewhere."""
    status = data_dir.stat()
    name = f"keiki-{status.st_dev}-{status.st_ino}"
    RUN_FOLDER.mkdir(0o700, exist_ok=True)
    note = RUN_FOLDER / f"{name}.json"
    top = Cgroup.top(name, json.loads(note.read_bytes()) if note.exists() else None)
    note.with_suffix(".new").write_text(json.dumps(top.folders))
    note.with_suffix(".new").rename(note)
    try:
        yield top
    finally:
        if top.names() <= {HELPERS}:
            top.child(HELPERS).destroy()
            top.destroy()
            note.unlink()
