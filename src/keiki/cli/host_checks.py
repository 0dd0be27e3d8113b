"""What `keiki doctor` reads off the host. A check returns what it found or raises HostError."""

import ctypes
import os
import platform
import re
import resource
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from keiki.cli.setup import require_root
from keiki.errors import HostError

OLDEST_KERNEL = (5, 19)
"""The first whose overlayfs takes idmapped layers."""

_CAPABILITIES = {"NET_ADMIN": 12, "SYS_PTRACE": 19, "SYS_ADMIN": 21, "MKNOD": 27}
_NAMESPACES = ("user", "pid", "mount", "net", "ipc", "uts", "time", "cgroup")
_PROGRAMS = {
    "losetup": "mount",
    "mkfs.ext4": "e2fsprogs",
    "mkfs.xfs": "xfsprogs",
    "nft": "nftables",
    "skopeo": "skopeo",
    "umoci": "umoci",
}
_CONTROLLERS = ("cpu", "memory", "pids")

# What a fork of 100 needs of limits that all sandboxes share, and a value that leaves room.
_SYSCTLS = {
    "fs.inotify.max_user_instances": (128, 8192),
    "kernel.pid_max": (32768, 4194304),
    "kernel.pty.max": (2048, 16384),
    "kernel.threads-max": (8192, 262144),
    "vm.max_map_count": (65530, 1048576),
    **{
        f"user.max_{kind}_namespaces": (1024, 65536)
        for kind in ("user", "pid", "mnt", "net", "ipc", "uts", "time", "cgroup")
    },
}
_FEWEST_DESCRIPTORS = 4096


def privileges() -> str:
    require_root()
    status = Path("/proc/self/status").read_text()
    held = int(re.findall(r"CapEff:\s*(\w+)", status)[0], 16)
    if missing := [f"CAP_{name}" for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        raise HostError(
            f"Root lacks {', '.join(missing)}.",
            hint="Run Keiki on the host, in a virtual machine, or in a privileged container.",
        )
    return "root"


def kernel() -> str:
    release = platform.release()
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        oldest = ".".join(map(str, OLDEST_KERNEL))
        raise HostError(f"Linux {release} is too old.", hint=f"Boot Linux {oldest} or later.")
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        raise HostError(
            "The kernel cannot checkpoint processes.",
            hint="Boot one built with CONFIG_CHECKPOINT_RESTORE, as Debian's and Ubuntu's are.",
        )
    return f"Linux {release} on {platform.machine()}"


def namespaces() -> str:
    for kind in _NAMESPACES:
        done = subprocess.run(["unshare", f"--{kind}", "true"], capture_output=True, text=True)
        if done.returncode:
            raise HostError(
                f"Cannot make a {kind} namespace: {done.stderr.strip()}",
                hint="Run as root outside any seccomp filter, on a kernel that has them.",
            )
    return ", ".join(_NAMESPACES)


def cgroups() -> str:
    root = Path("/sys/fs/cgroup")
    unified = (root / "cgroup.controllers").exists()
    if unified:
        present = (root / "cgroup.controllers").read_text().split()
    else:
        present = [name for name in _CONTROLLERS if (root / name / "tasks").exists()]
    if missing := [name for name in _CONTROLLERS if name not in present]:
        raise HostError(
            f"{root} has no controller for {', '.join(missing)}.",
            hint="Boot without cgroup_disable=, or give the container those controllers.",
        )
    if not os.access(root if unified else root / "memory", os.W_OK):
        raise HostError(f"{root} is read-only.", hint="Run as root, with it mounted writable.")
    return "version 2" if unified else "version 1"


def file_systems() -> str:
    for name in ("overlay", "xfs"):
        if name not in Path("/proc/filesystems").read_text().split() and not _has_module(name):
            raise HostError(
                f"The kernel has no {name} file system.",
                hint=f"Install this kernel's modules, then run: modprobe {name}",
            )
    if not Path("/dev/loop-control").exists():
        raise HostError("There are no loop devices.", hint="modprobe loop")
    return "overlay, xfs, loop devices"


def programs() -> str:
    missing = {package for name, package in _PROGRAMS.items() if not shutil.which(name)}
    try:
        ctypes.CDLL("libseccomp.so.2")
    except OSError:
        missing.add("libseccomp2")
    if missing:
        names = " ".join(sorted(missing))
        raise HostError(f"Not installed: {names}.", hint=f"apt-get install {names}")
    return ", ".join([*_PROGRAMS, "libseccomp"])


def limits(sysctls: Path = Path("/proc/sys")) -> str:
    low = {}
    for name, (least, roomy) in _SYSCTLS.items():
        path = sysctls / name.replace(".", "/")
        if path.exists() and (value := int(path.read_text())) < least:
            low[f"{name} is {value}"] = f"{name}={roomy}"
    if low:
        raise HostError(
            f"Too low for a fork of 100: {', '.join(low)}.",
            hint=f"sysctl -w {' '.join(low.values())}",
        )
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors < _FEWEST_DESCRIPTORS:
        raise HostError(
            f"At most {descriptors} files can be open, too few for a fork of 100.",
            hint="Run `ulimit -Hn 524288` first, or set LimitNOFILE in the systemd unit.",
        )
    return "room for a fork of 100"


def _has_module(name: str) -> bool:
    modprobe = shutil.which("modprobe")
    return modprobe is not None and subprocess.call([modprobe, "--dry-run", "--quiet", name]) == 0


CHECKS: dict[str, Callable[[], str]] = {
    "Privileges": privileges,
    "Kernel": kernel,
    "Namespaces": namespaces,
    "Cgroups": cgroups,
    "File systems": file_systems,
    "Programs": programs,
    "Limits": limits,
}
