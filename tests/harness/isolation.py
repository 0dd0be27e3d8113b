"""Gives the test run its own mounts, network and scratch folder."""

import atexit
import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000


def mount_folders(scratch):
    """Data folders lie on a file system with reflinks, so that a copy of one costs nothing."""
    image, folders = scratch / "folders.xfs", scratch / "folders"
    if not image.exists():
        folders.mkdir()
        with image.open("wb") as file:
            file.truncate(64 << 30)
        subprocess.run(["mkfs.xfs", "-qK", "-s", "size=4096", "-l", "size=64m", image], check=True)
    subprocess.run(["mount", "-o", "loop,discard", image, folders], check=True)


class Isolation:
    """Make it before any thread exists: only the calling thread changes namespace."""

    def __init__(self):
        self.scratch = Path(tempfile.mkdtemp(prefix="keiki-test-", dir="/var/tmp"))
        self.scratch.chmod(0o711)
        # Started first, it stays outside: no mount made by a test is in its way.
        self._janitor = subprocess.Popen(
            [sys.executable, "-m", "tests.harness.janitor", self.scratch],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        atexit.register(self._janitor.communicate)

        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "the tests need mount and network namespaces")
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        self.folders = self.scratch / "folders"
        mount_folders(self.scratch)
        for name in list(os.environ):
            if name.startswith(("E2B_", "CRUCIBLE_")) or name.lower().endswith("_proxy"):
                del os.environ[name]
        os.environ["KEIKI_CONFIG"] = os.devnull
        os.environ["KEIKI_ON_STOP"] = "kill"  # Tests that leave sandboxes running say so by flag.
        os.environ["KEIKI_DATA_DIR"] = str(self.scratch / "unused")
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(self.scratch / "hypothesis")

    def new_folder(self, name):
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folders))
        folder.chmod(0o711)
        return folder

    def stop_at_exit(self, pid):
        self._janitor.stdin.write(b"%d\n" % pid)
