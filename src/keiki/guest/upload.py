"""Writing a file so that its path shows the old content or all of the new, and never a part."""

from __future__ import annotations

import os
import stat

from keiki.guest.entries import METADATA_PREFIX, STAGING_PREFIX, make_folders, missing_folders
from keiki.guest.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from keiki.guest.accounts import Account

_MAX_METADATA_BYTES = 4096
_MAX_XATTR_NAME = 255


def require_regular(path: str, mode: int) -> None:
    """A FIFO or a device could block the agent, or never end."""
    if stat.S_ISDIR(mode):
        raise Refusal("path", f"Path '{path}' is a directory")
    if not stat.S_ISREG(mode):
        raise Refusal("path", f"Path '{path}' is a FIFO, a socket or a device, not a file")


def remove_stale_uploads() -> None:
    """A checkpoint of files only may have been taken in mid-upload."""
    for name in os.listdir("/"):
        if name.startswith(STAGING_PREFIX):
            _unlink("/" + name)


def _unlink(path: str) -> None:
    try:  # noqa: SIM105
        os.unlink(path)
    except OSError:
        pass


def _top_of_mount(folder: str) -> str:
    missing = missing_folders(folder)
    folder = os.path.dirname(missing[0]) if missing else folder
    device = os.stat(folder).st_dev
    while folder != "/" and os.stat(parent := os.path.dirname(folder)).st_dev == device:
        folder = parent
    return folder


def _attributes(metadata: dict[str, str]) -> dict[str, bytes]:
    attributes = {METADATA_PREFIX + key: value.encode() for key, value in metadata.items()}
    sizes = [len(name.encode()) for name in attributes]
    if "" in metadata or max(sizes, default=0) > _MAX_XATTR_NAME:
        longest = _MAX_XATTR_NAME - len(METADATA_PREFIX)
        raise Refusal("invalid", f"A metadata key has 1 to {longest} bytes")
    if sum(sizes) + sum(map(len, attributes.values())) > _MAX_METADATA_BYTES:
        raise Refusal("invalid", f"A file's metadata is at most {_MAX_METADATA_BYTES} bytes")
    return attributes


class StagedFile:
    """Grows at the top of its file system, out of the way of the programs that use its folder.

    It has a name, because CRIU would copy an unlinked file into any dump taken meanwhile.
    """

    def __init__(
        self, path: str, owner: Account, metadata: dict[str, str], mode: int = 0o644
    ) -> None:
        self.path = os.path.realpath(path)
        self._owner = owner
        self._attributes = _attributes(metadata)
        self._mode = mode
        self._size = 0
        self.replaces = False
        try:
            old = os.stat(self.path)
        except FileNotFoundError:
            pass
        else:
            require_regular(path, old.st_mode)
            self.replaces, self._mode = True, old.st_mode & 0o777
        top = _top_of_mount(os.path.dirname(self.path))
        self._staged = os.path.join(top, STAGING_PREFIX + os.urandom(8).hex())
        try:
            self._fd = os.open(self._staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise self._about_path(error) from None

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        self._size += len(view)
        try:
            while view:
                view = view[os.write(self._fd, view) :]
        except OSError as error:
            raise self._about_path(error) from None

    def commit(self) -> None:
        fd, owner = self._fd, self._owner
        make_folders(os.path.dirname(self.path), owner)
        try:
            os.fchown(fd, owner.uid, owner.gid)
            os.fchmod(fd, self._mode)
            for name, value in (self._inherited() | self._attributes).items():
                os.setxattr(fd, name, value)
            os.rename(self._staged, self.path)
        except OSError as error:
            raise self._about_path(error) from None
        self._fd = -1
        # Neither call changes anything. They give inotify what a plain write would have given it:
        # a change of owner, a write and a close, under the file's own name.
        try:
            os.fchown(fd, owner.uid, owner.gid)
            if self._size:
                os.posix_fallocate(fd, 0, 1)
        except OSError:
            pass
        finally:
            os.close(fd)

    def discard(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
            _unlink(self._staged)

    def _inherited(self) -> dict[str, bytes]:
        """The replaced file's ACL and the attributes that other programs gave it."""
        try:
            return {
                name: os.getxattr(self.path, name)
                for name in (os.listxattr(self.path) if self.replaces else ())
                if name.startswith(("user.", "system.")) and not name.startswith(METADATA_PREFIX)
            }
        except OSError:
            return {}

    def _about_path(self, error: OSError) -> OSError:
        return OSError(error.errno, error.strerror, self.path)
