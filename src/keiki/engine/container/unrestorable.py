"""What CRIU dumps without a word and then cannot restore, so that a pause would lose the guest."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from keiki.engine.container import dump_failure, staging
from keiki.engine.container.criu_messages import read_image, write_image
from keiki.engine.container.guest_processes import GuestProcess
from keiki.errors import EngineError

# A restore opens files before it has made threads, or the other descriptors.
_NOT_THERE_YET = re.compile(rb"/proc/(\d+)/(task/(?!\1(/|$))\d+|(task/\d+/)?fdinfo/\d+)")


def require_programs(processes: Iterable[GuestProcess]) -> None:
    for process in processes:
        with suppress(OSError):  # a zombie has none
            if not os.stat(f"/proc/{process.host_pid}/exe").st_mode & 0o111:
                raise EngineError(
                    f"The sandbox cannot be captured: {dump_failure.name(process.host_pid)}"
                    " runs a program whose file is no longer executable"
                )


def require_sessions(images: Path, processes: Iterable[GuestProcess]) -> None:
    """A process gets its session from an ancestor, and each hands down only one besides its own."""
    tree = read_image(images / "pstree.img", "Process")[1]
    parents, sessions = staging.restored_parents(tree), {each.pid: each.sid for each in tree}
    born_into: dict[int, int] = {}
    for pid, session in sessions.items():
        ancestor = parents[pid]
        if session in (pid, sessions.get(ancestor)):
            continue
        while ancestor != session:
            if not ancestor or born_into.setdefault(ancestor, session) != session:
                names = (dump_failure.name(each.host_pid) for each in processes if each.pid == pid)
                raise EngineError(
                    f"The sandbox cannot be captured: {next(names, f'process {pid}')}"
                    " was adopted by a process of another session"
                )
            ancestor = parents[ancestor]


def replace(images: Path) -> None:
    _empty_proc_files(images)
    _return_foregrounds(images)


def _empty_proc_files(images: Path) -> None:
    magic, files = read_image(images / "files.img", "File")
    if not (early := [file.reg for file in files if _NOT_THERE_YET.match(file.reg.name)]):
        return
    mounts = read_image(next(images.glob("mountpoints-*.img")), "Mount")[1]
    null = next(mount for mount in mounts if mount.mountpoint == b"/dev/null")
    for file in early:
        file.name, file.mnt_id, file.pos = null.mountpoint, null.mnt_id, 0
        file.flags &= ~os.O_DIRECTORY
        for field in "mode", "size":
            file.ClearField(field)
    write_image(images / "files.img", magic, files)


def _return_foregrounds(images: Path) -> None:
    """A terminal whose job has ended goes to its session's leader, which is about to take it."""
    if not (listed := images / "tty-info.img").exists():
        return
    groups = {process.pgid for process in read_image(images / "pstree.img", "Process")[1]}
    magic, terminals = read_image(listed, "TerminalInfo")
    for terminal in terminals:
        if terminal.pgrp and terminal.pgrp not in groups:
            terminal.pgrp = terminal.sid
    write_image(listed, magic, terminals)
