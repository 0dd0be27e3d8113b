"""The one file system, with reflinks, that holds every layer, checkpoint and running machine."""

import errno
import logging
import os
import queue
import secrets
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from keiki.engine.container import linux
from keiki.errors import CapacityError, EngineError, HostError, KeikiError

RESERVE_BYTES = 512 << 20
# Past this size XFS has inode numbers over 32 bits, and CRIU cannot find bound unix sockets.
_MAX_IMAGE_BYTES = 1 << 40
_MAKE_ROOM = "Delete snapshots or sandboxes, or enlarge the disk."

_log = logging.getLogger(__name__)


def run(*argv: str | Path) -> str:
    """Run a host program and return its output."""
    try:
        done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise HostError(
            f"{argv[0]} is not installed",
            hint="Install the packages xfsprogs, e2fsprogs, util-linux, mount and nftables.",
        ) from None
    if done.returncode:
        raise HostError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout


def new_name() -> str:
    """Short, because an overlay's layers must all fit in one page of mount options."""
    return secrets.token_hex(5)


def make_image(image: Path) -> None:
    """An empty pool, as large as the disk beneath it."""
    draft = image.with_suffix(".new")
    with linux.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
        os.ftruncate(fd, min(shutil.disk_usage(image.parent).total, _MAX_IMAGE_BYTES))
        run("mkfs.xfs", "-qK", "-m", "reflink=1", "-s", "size=4096", "-l", "size=64m", draft)
        os.fsync(fd)
    draft.rename(image)


def mount_image(image: Path, target: Path, kind: str, *choices: str) -> None:
    """With the first choice of options that works. It joins any mount that the image has."""
    # Direct I/O keeps the image out of the page cache, which already holds the files in it.
    flags = ["--find", "--show", "--nooverlap", "--direct-io=on", "--sector-size=4096"]
    device = run("losetup", *flags, image).strip()
    try:
        for options in choices:
            try:
                return linux.mount(device, target, kind, linux.MS_NOSUID | linux.MS_NODEV, options)
            except OSError:
                if options == choices[-1]:
                    raise
    finally:
        run("losetup", "--detach", device)  # takes effect when the last mount goes


class Pool:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._image = data_dir / "pool.xfs"
        self.path = data_dir / "pool"
        self.layers = self.path / "l"
        self.machines = self.path / "m"
        self.shared = self.path / "shared"
        """The part that CRIU can see."""
        self.checkpoints = self.shared / "checkpoints"
        self.runtimes = self.shared / "runtimes"
        self.meminfo = self.shared / "meminfo"
        self._trash = self.path / "trash"
        self._discarded: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._sweeper = threading.Thread(target=self._sweep, name="keiki-trash", daemon=True)

    def require_present(self) -> None:
        """On an empty pool, the daemon would take all that its database names for lost."""
        if not (self._image.exists() or self.layers.exists()):
            raise HostError(
                f"{self._data_dir} has lost its snapshots: {self._image.name} is missing,"
                f" and {self.path.name}/ is empty",
                hint="Put them back or mount them. To start afresh, remove the whole folder.",
            )

    def open(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self._image.exists():
            self._mount_image()
        elif refusal := _try_reflink(self.path):
            if self.layers.exists():  # An image would hide them.
                raise HostError(
                    f"{self.path} holds snapshots, and cannot take reflinks: {refusal.strerror}",
                    hint="Put the data folder on XFS or btrfs, with some room.",
                )
            make_image(self._image)
            self._mount_image()
        # Guests make setuid files, so no other user of the host may get in.
        self.path.chmod(0o700)
        for folder in self.layers, self.machines, self._trash:
            folder.mkdir(0o700, exist_ok=True)
        for folder in self.shared, self.checkpoints, self.runtimes, self.meminfo:
            folder.mkdir(exist_ok=True)
            folder.chmod(0o711)
        self._discarded.put(True)
        self._sweeper.start()

    def close(self) -> None:
        self._discarded.put(False)
        self._sweeper.join()
        if self._image.exists():
            linux.unmount(self.path)

    def discard(self, folder: Path) -> None:
        """Delete a folder in the background."""
        try:
            folder.rename(self._trash / new_name())
        except FileNotFoundError:
            return
        except OSError as error:
            _log.warning("%s stays until the next start: %s", folder, error)
        self._discarded.put(True)

    def free_bytes(self) -> int:
        """An image is sparse, so the disk beneath it can run out first."""
        return min(shutil.disk_usage(path).free for path in (self.path, self._data_dir))

    def used_bytes(self) -> int:
        """XFS counts a fiftieth of itself as used for metadata that it has yet to write."""
        used = shutil.disk_usage(self.path).used
        return min(used, self._image.stat().st_blocks * 512) if self._image.exists() else used

    def require_room(self, size: int = 0) -> None:
        if (free := self.free_bytes()) < size + RESERVE_BYTES:
            raise CapacityError(
                f"The data disk has {free >> 20} MiB free, and this needs {size >> 20} MiB"
                f" beyond a reserve of {RESERVE_BYTES >> 20} MiB",
                hint=_MAKE_ROOM,
            )

    def explain(self, error: OSError, doing: str) -> KeikiError:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return CapacityError(f"Could not {doing}: the data disk is full", hint=_MAKE_ROOM)
        return EngineError(f"Could not {doing}: {error}")

    def _mount_image(self) -> None:
        # nouuid: a copy of a data folder can run beside the original. Not every kernel has quotas.
        mount_image(self._image, self.path, "xfs", "discard,nouuid,prjquota", "discard,nouuid")

    def _sweep(self) -> None:
        if self._image.exists():
            # Writes that a host crash cut short leave blocks in the image that no file owns.
            with suppress(HostError):  # The disk beneath may have no holes.
                run("fstrim", self.path)
        going_on = True
        while going_on:
            going_on = self._discarded.get()
            # `rm` copes with trees of any depth, and does not hold the interpreter's lock.
            if names := os.listdir(self._trash)[:4096]:
                try:
                    run("nice", "rm", "-rf", "--", *(self._trash / name for name in names))
                except HostError as error:
                    _log.warning("%s", error)


def _try_reflink(folder: Path) -> OSError | None:
    with tempfile.TemporaryFile(dir=folder) as source, tempfile.TemporaryFile(dir=folder) as target:
        try:
            linux.reflink(source.fileno(), target.fileno())
        except OSError as error:
            return error
    return None
