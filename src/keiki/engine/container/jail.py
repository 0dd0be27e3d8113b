"""The small mount namespace that confines CRIU, and each machine's copy of it.

A machine's overlay is mounted in its own copy only. The host never sees it, it goes when the
machine does, and a restore has a handful of mounts to clone however many machines run.
"""

import importlib.util
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from keiki.engine.container import linux
from keiki.engine.container.id_ranges import IdRange
from keiki.engine.container.linux import CLONE_NEWNS, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from keiki.engine.container.pool import Pool
from keiki.errors import HostError

ROOT = "/keiki/root"
SHARED = "/keiki/shared"
LIBRARY = "/keiki/zygote.so"
STAND_INS = "/keiki/stand-ins"
EMPTY = "/keiki/empty"
DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}

_POOL = "/keiki/pool"
# These bring in two thirds of CRIU's mappings, which each of a restore's forks would copy. The
# zygote library takes their place: TLS is never used, and it loads nftables when that is needed.
_STOOD_IN_FOR = ("libgnutls.so.30", "libnftables.so.1")
# index and nfs_export: CRIU finds the files that inotify watches by handle.
# redirect_dir: a directory of a lower layer can be renamed.
# uuid: handles stay valid when a pool is copied to another file system.
# volatile: an upper never outlives the host, so neither fsync nor unmounting flushes the pool.
_OVERLAY = "index=on,nfs_export=on,redirect_dir=on,metacopy=off,uuid=off,volatile"


class Jail:
    """Call its methods on worker threads."""

    def __init__(self, pool: Pool, criu_root: Path, mount_point: Path) -> None:
        self._pool = pool
        spec = importlib.util.find_spec("keiki.engine.container.libzygote")
        if spec is None or spec.origin is None:
            raise HostError(
                "Keiki was installed without a C compiler, so it lacks the server's zygote library",
                hint="Install gcc and libc6-dev. Then install Keiki again, with pip's "
                "--force-reinstall and --no-cache-dir.",
            )
        library = Path(spec.origin).read_bytes()
        with linux.opened("/proc/thread-self/ns/mnt", 0) as home, linux.entered(home, CLONE_NEWNS):
            linux.unshare(CLONE_NEWNS)
            linux.mount(None, "/", flags=linux.MS_REC | linux.MS_PRIVATE)
            os.umask(0o022)
            _furnish(mount_point, criu_root, pool.shared, library)
            linux.change_root(mount_point)
            self.namespace = linux.open_namespace(CLONE_NEWNS)

    def inside(self, path: Path) -> str:
        """Where CRIU sees a path of the pool's shared part."""
        return f"{SHARED}/{path.relative_to(self._pool.shared)}"

    def with_root(self, layers: Sequence[str], machine: str, ids: IdRange) -> int:
        """A new mount namespace with the machine's overlay at ROOT. Layers are topmost first."""
        lower = ":".join(f"l/{layer}/f" for layer in layers)
        folders = f"lowerdir={lower},upperdir=m/{machine}/upper,workdir=m/{machine}/work"
        pool = linux.idmapped_tree(self._pool.path, ids.idmap)
        try:
            with linux.entered(self.namespace, CLONE_NEWNS):
                linux.unshare(CLONE_NEWNS)
                linux.attach_tree(pool, _POOL)
                os.chdir(_POOL)  # relative paths, because the guest can read the options
                linux.mount("overlay", ROOT, "overlay", MS_NODEV, f"{folders},{_OVERLAY}")
                linux.unmount(_POOL)
                return linux.open_namespace(CLONE_NEWNS)
        finally:
            os.close(pool)

    def close(self) -> None:
        os.close(self.namespace)


def _furnish(top: Path, criu_root: Path, shared: Path, library: bytes) -> None:
    linux.mount("jail", top, "tmpfs", MS_NOSUID, "mode=755")
    for folder in "/usr", "/proc", "/sys", "/dev/pts", "/run", "/tmp", ROOT, SHARED, EMPTY, _POOL:
        os.makedirs(f"{top}{folder}")
    for name in "lib", "lib64":
        (top / name).symlink_to(f"usr/{name}")
    for name, number in DEVICES.items():
        os.mknod(top / "dev" / name, stat.S_IFCHR, os.makedev(*number))
        os.chmod(top / "dev" / name, 0o666)
    Path(f"{top}{LIBRARY}").write_bytes(library)
    os.mkdir(f"{top}{STAND_INS}")
    for name in _STOOD_IN_FOR:
        os.symlink(LIBRARY, f"{top}{STAND_INS}/{name}")
    linux.bind(criu_root / "usr", top / "usr", MS_RDONLY | MS_NOSUID | MS_NODEV)
    linux.bind(shared, f"{top}{SHARED}", MS_NOSUID | MS_NODEV)
    for kind, folder in ("proc", "proc"), ("sysfs", "sys"), ("devpts", "dev/pts"):
        linux.mount(kind, top / folder, kind, MS_NOSUID | MS_NOEXEC)
