"""A folder of built trees, shared by every data folder and process on the host.

An entry is `<kind>-<hash of its recipe>/`, holding `root/` and `label`. It appears whole or not at
all, never changes, and stays for as long as a process that asked for it lives.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from keiki.errors import HostError

Progress = Callable[[str], None]
"""Told in a few words what is happening now. May be called from any thread."""

FORMAT = 1
KEEP_UNUSED_SECONDS = 24 * 3600

_held: dict[Path, int] = {}


@dataclass(frozen=True)
class Entry:
    root: Path
    label: str
    """What the build returned, such as a version or a digest."""


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def default_directory() -> Path:
    return Path(os.environ.get("KEIKI_CACHE_DIR") or "/var/cache/keiki")


class Cache:
    def __init__(self, directory: Path | None = None, progress: Progress | None = None) -> None:
        self.directory = (directory or default_directory()).absolute()
        self.progress: Progress = progress or (lambda _: None)

    def ensure(self, kind: str, recipe: object, build: Callable[[Path], str]) -> Entry:
        """The entry for `recipe`. If there is none, `build` makes its root and returns its label.

        Only root can enter an entry: a root file system holds setuid programs, and folders that
        belong to whichever host user happens to have a guest user's ID.
        """
        path = self.directory / f"{kind}-{fingerprint(FORMAT, recipe)}"
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with (self.directory / f"{kind}.lock").open("w") as lock:
                self._acquire(lock.fileno(), kind)
                if not path.exists():
                    self._prune(kind)
                    self._build(path, self.directory / f"{kind}.partial", build)
                _hold(path)
            return Entry(path / "root", (path / "label").read_text())
        except OSError as error:
            raise HostError(
                f"Cannot prepare {kind} in the cache {self.directory}: {error}",
                hint="Run as root, with KEIKI_CACHE_DIR on a writable disk that has 2 GB free.",
            ) from error

    def _acquire(self, lock: int, kind: str) -> None:
        if not _try_exclusive(lock):
            self.progress(f"{kind}: waiting for another process")
            fcntl.flock(lock, fcntl.LOCK_EX)

    def _build(self, path: Path, partial: Path, build: Callable[[Path], str]) -> None:
        _remove(partial)
        partial.mkdir(mode=0o700)
        try:
            (partial / "label").write_text(build(partial / "root"))
            # Builds skip fsync, so without this a crash could publish empty files.
            subprocess.run(["sync", "--file-system", partial], check=True)
            partial.rename(path)
        finally:
            _remove(partial)

    def _prune(self, kind: str) -> None:
        partial = self.directory / f"{kind}.partial"
        for path in self.directory.glob(f"{kind}-{'?' * 32}"):
            if time.time() - path.stat().st_mtime < KEEP_UNUSED_SECONDS:
                continue
            descriptor = os.open(path, os.O_RDONLY)
            try:
                if _try_exclusive(descriptor):
                    _remove(partial)
                    path.rename(partial)
            finally:
                os.close(descriptor)


def _hold(path: Path) -> None:
    os.utime(path)
    if path not in _held:
        _held[path] = os.open(path, os.O_RDONLY)
        fcntl.flock(_held[path], fcntl.LOCK_SH)


def _try_exclusive(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)
