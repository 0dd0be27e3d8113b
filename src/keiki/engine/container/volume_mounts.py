"""Puts volumes into a guest, each through a mount that shifts owners to the guest's IDs.

CRIU mounts those on which the checkpoint holds something, as externals. All others are attached
from outside, just before the guest's processes run. Call these on a worker thread.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from keiki.engine.container import linux, volume_holds
from keiki.engine.container.berth import Berth
from keiki.engine.container.host import Host
from keiki.engine.container.volume_images import ROOT_PREFIX
from keiki.errors import ConflictError, InvalidError

_OFFERED = "/keiki/volumes"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MOUNTED = re.compile(rf"^\S+ \S+ \S+ /({ROOT_PREFIX}\w+) (\S+) ", re.MULTILINE | re.ASCII)
_ESCAPE = re.compile(r"\\([0-7]{3})")


def dump_externals(pid: int) -> list[str]:
    """From the guest's mount table, since it can move a volume by renaming a folder above it."""
    return [
        f"mnt[{_ESCAPE.sub(lambda code: chr(int(code[1], 8)), path)}]:{name}"
        for name, path in _MOUNTED.findall(linux.read_text(f"/proc/{pid}/mountinfo"))
    ]


def offer(host: Host, berth: Berth) -> list[str]:
    """Mount the held volumes where the restore finds them, and return its externals."""
    externals = []
    for index, volume_id in enumerate(dict.fromkeys(h.volume_id for h in berth.origin.holds)):
        holds = [hold for hold in berth.origin.holds if hold.volume_id == volume_id]
        if all(mount.volume_id != volume_id for mount in berth.mounts):
            raise ConflictError(f"{holds[0].path!r} is on a volume that this sandbox lacks")
        with host.volumes.mounted(volume_id) as folder:
            volume_holds.require_intact(holds, folder)
        with (
            _tree(host, berth, volume_id) as tree,
            linux.entered(berth.namespace, linux.CLONE_NEWNS),
        ):
            os.makedirs(place := f"{_OFFERED}/{index}", exist_ok=True)
            linux.attach_tree(tree, place)
        externals.append(f"mnt[{ROOT_PREFIX}{volume_id}]:{place}")
    return externals


def attach(host: Host, berth: Berth, pidfd: int) -> None:
    held = {hold.volume_id for hold in berth.origin.holds}
    for mount in berth.mounts:
        if mount.volume_id not in held:
            with (
                _tree(host, berth, mount.volume_id) as tree,
                linux.entered(pidfd, linux.CLONE_NEWNS),
            ):
                _go_to(mount.path)
                linux.attach_tree(tree, ".")


@contextmanager
def _tree(host: Host, berth: Berth, volume_id: str) -> Iterator[int]:
    with host.volumes.mounted(volume_id) as folder:
        tree = linux.idmapped_tree(folder, berth.ids.idmap)
    try:
        yield tree
    finally:
        os.close(tree)


def _go_to(path: str) -> None:
    """Enter a folder of the guest, following no link. New folders get their parent's owner."""
    with ExitStack() as stack:
        folder = stack.enter_context(linux.opened("/", _FOLDER))
        for name in path.strip("/").split("/"):
            above, made = os.fstat(folder), False
            with suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=folder)
                made = True
            try:
                folder = stack.enter_context(linux.opened(name, _FOLDER, folder))
            except NotADirectoryError:
                raise InvalidError(
                    f"A volume cannot be mounted at {path!r}, since {name!r} is a file or a link"
                ) from None
            if made:
                os.fchown(folder, above.st_uid, above.st_gid)
        os.fchdir(folder)
