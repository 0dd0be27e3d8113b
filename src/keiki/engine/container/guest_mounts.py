"""What is mounted in a guest: made once at boot, and made again by CRIU at each restore.

None of it is a tmpfs, which CRIU would pack with tar. /dev/shm and /tmp are folders of the
overlay, so they are captured by reflink like all other files.
"""

import os
import shutil
import uuid
from pathlib import Path

from keiki.engine.container import jail, linux
from keiki.engine.container.linux import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from keiki.toolchain import RUNTIME_MOUNT

_INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC
_MEMINFO = "/proc/meminfo"
_LINKS = {
    "ptmx": "pts/ptmx",
    "fd": "/proc/self/fd",
    "stdin": "fd/0",
    "stdout": "fd/1",
    "stderr": "fd/2",
}
# Only what any user can read needs a mask: the guest's root is nobody to the host's /proc.
# The kernel itself leaves other users' keys out of /proc/keys and /proc/key-users.
_MASKED = (
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
)


def dump_externals() -> list[str]:
    """Names each mount that comes from outside the guest. The names are a stored format."""
    names = {f"/dev/{name}": name for name in jail.DEVICES} | {RUNTIME_MOUNT: "runtime"}
    names |= {path: _mask(path) for path in _MASKED} | {_MEMINFO: "meminfo"}
    return [f"mnt[{path}]:{name}" for path, name in names.items()]


def restore_externals(runtime: str, meminfo: str) -> list[str]:
    return [f"mnt[{name}]:{source}" for name, source in _sources(runtime, meminfo).items()]


def mount_all(runtime: str, meminfo: str) -> None:
    """Runs as a new guest's first process, which is alone with the guest's files."""
    root, sources = jail.ROOT, _sources(runtime, meminfo)
    linux.bind(root, root)
    for path in "/proc", "/sys", "/dev", "/dev/pts", "/dev/shm", RUNTIME_MOUNT:
        _make_folder(Path(root + path))
    os.chmod(f"{root}/dev/shm", 0o1777)
    linux.mount("proc", f"{root}/proc", "proc", _INERT)
    linux.mount("sysfs", f"{root}/sys", "sysfs", _INERT | MS_RDONLY)
    terminals = "newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"
    linux.mount("devpts", f"{root}/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, terminals)
    for name in jail.DEVICES:
        _vacated(f"{root}/dev/{name}").touch()
        linux.bind(sources[name], f"{root}/dev/{name}")
    for name, target in _LINKS.items():
        _vacated(f"{root}/dev/{name}").symlink_to(target)
    linux.bind(f"{root}/proc/sys", f"{root}/proc/sys", _INERT | MS_RDONLY)
    for path in filter(os.path.exists, _MASKED):
        linux.bind(sources[_mask(path)], root + path)
    linux.bind(meminfo, root + _MEMINFO)
    # The runtime's mount hides this file. Being in the overlay, it lasts until the next boot.
    boot_id = _vacated(f"{root}{RUNTIME_MOUNT}/boot_id")
    boot_id.write_text(f"{uuid.uuid4()}\n")
    linux.bind(boot_id, f"{root}/proc/sys/kernel/random/boot_id", _INERT | MS_RDONLY)
    linux.bind(runtime, root + RUNTIME_MOUNT, MS_RDONLY | MS_NOSUID | MS_NODEV)
    linux.change_root(root)


def _mask(path: str) -> str:
    return "empty" if os.path.isdir(path) else "null"


def _sources(runtime: str, meminfo: str) -> dict[str, str]:
    return {name: f"/dev/{name}" for name in jail.DEVICES} | {
        "runtime": runtime,
        "meminfo": meminfo,
        "empty": jail.EMPTY,
    }


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _make_folder(path: Path) -> None:
    if not _is_folder(path):
        path.unlink(missing_ok=True)
        path.mkdir()


def _vacated(name: str) -> Path:
    if _is_folder(path := Path(name)):
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    return path
