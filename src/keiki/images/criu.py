"""CRIU in a root file system of its own, because the versions that hosts ship are too old."""

import os
import re
from pathlib import Path

from keiki.errors import HostError
from keiki.images import debian
from keiki.images.cache import Cache
from keiki.toolchain import Criu

PROGRAM = "/usr/sbin/criu"
OLDEST = (4, 2)

# CRIU runs tar for a tmpfs, and ip for a network namespace.
_PACKAGES = ("criu", "tar", "gzip", "iproute2")
_MOUNT_POINTS = ("proc", "sys", "dev", "run", "tmp", "keiki")


def ensure_criu(cache: Cache) -> Criu:
    if chosen := os.environ.get("KEIKI_CRIU_ROOT"):
        root = Path(chosen).absolute()
        return Criu(root, PROGRAM, _checked_version(root))

    def build(root: Path) -> str:
        debian.extract(root, _PACKAGES, lambda step: cache.progress(f"criu: {step}"))
        for name in ("bin", "sbin", "lib", "lib64"):
            if not os.path.lexists(root / name):
                (root / name).symlink_to(f"usr/{name}")
        for name in _MOUNT_POINTS:
            (root / name).mkdir(exist_ok=True)
        return _checked_version(root)

    entry = cache.ensure("criu", (debian.TESTING, _PACKAGES, _MOUNT_POINTS), build)
    return Criu(entry.root, PROGRAM, entry.label)


def _checked_version(root: Path) -> str:
    hint = (
        f"KEIKI_CRIU_ROOT names a root file system with CRIU {OLDEST[0]}.{OLDEST[1]} or later "
        f"at {PROGRAM}, its libraries, and the folders /{' /'.join(_MOUNT_POINTS)}."
    )
    for name in (PROGRAM[1:], *_MOUNT_POINTS):
        if not os.path.lexists(root / name):
            raise HostError(f"{root} has no /{name}.", hint=hint)
    report = debian.output("unshare", f"--root={root}", PROGRAM, "--version")
    found = re.search(r"Version: ((\d+)\.(\d+)\S*)", report)
    if not found or (int(found[2]), int(found[3])) < OLDEST:
        raise HostError(f"The CRIU in {root} is too old: {report.strip()}", hint=hint)
    return found[1]
