"""Restores each descriptor of `/dev/tty` as the terminal that it stands for.

CRIU refuses one in any foreground job, such as `less` or `sudo`, and cannot restore one that has
hung up. So zygote.c has it dump them as plain files, and their entries are rewritten here.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from keiki.engine.container import linux
from keiki.engine.container.criu_messages import MESSAGES, read_image, write_image
from keiki.engine.container.guest_processes import GuestProcess, borrowed

_GET_DEVICE = 0x80045432
_REGULAR_FILE, _TERMINAL = 1, 11


def name_real_devices(images: Path, processes: Iterable[GuestProcess]) -> None:
    """One that has hung up becomes `/dev/null`. The guest must still be frozen."""
    magic, entries = read_image(images / "files.img", "File")
    aliases = {file.id: file for file in entries if file.reg.name == b"/dev/tty"}
    if not aliases:
        return
    listed = images / "tty-info.img"
    info_magic, infos = read_image(listed, "TerminalInfo") if listed.exists() else (b"", [])
    by_id = {info.id: info for info in infos}
    table = next(images.glob("mountpoints-*.img"))
    mounts = {mount.mountpoint: mount.mnt_id for mount in read_image(table, "Mount")[1]}
    waiting, last_id = dict(aliases), max(file.id for file in entries)
    for process in (process for process in processes if process.maps):  # a zombie has no files
        number = read_image(images / f"ids-{process.pid}.img", "TaskIds")[1][0].files_id
        held_magic, descriptors = read_image(table := images / f"fdinfo-{number}.img", "Descriptor")
        for held in (held for held in descriptors if held.id in aliases):
            if file := waiting.pop(held.id, None):
                file.reg.ClearField("mode")
                if slave := _slave(process.host_pid, held.fd, by_id):
                    last_id += 1
                    entries.append(_make_terminal(file, slave, last_id, mounts[b"/dev/pts"]))
                else:
                    file.reg.name, file.reg.mnt_id = b"/dev/null", mounts[b"/dev/null"]
            held.type = aliases[held.id].type
        write_image(table, held_magic, descriptors)
    write_image(images / "files.img", magic, entries)
    if by_id:
        write_image(listed, info_magic, by_id.values())


def _slave(host_pid: int, number: int, infos: dict[int, Any]) -> Any:
    """CRIU numbers a slave as twice its index, and its master as one more."""
    with borrowed(host_pid, number) as terminal, suppress(OSError):
        device = linux.ask(terminal, _GET_DEVICE)
        slave_id = 2 * os.minor(device)
        if slave_id not in infos and (master := infos.get(slave_id + 1)):
            infos[slave_id] = MESSAGES["TerminalInfo"]()
            infos[slave_id].CopyFrom(master)
            infos[slave_id].id, infos[slave_id].rdev = slave_id, device
        return infos.get(slave_id)
    return None


def _make_terminal(file: Any, slave: Any, path_id: int, mount: int) -> Any:
    """Returns the further entry that a terminal has for its path."""
    path = MESSAGES["File"](type=_REGULAR_FILE, id=path_id, reg=file.reg)
    path.reg.id, path.reg.name, path.reg.mnt_id = path_id, b"/dev/pts/%d" % (slave.id // 2), mount
    opening = {"id": file.id, "flags": file.reg.flags, "fown": file.reg.fown}
    file.tty.CopyFrom(MESSAGES["Terminal"](tty_info_id=slave.id, regf_id=path_id, **opening))
    file.type = _TERMINAL
    file.ClearField("reg")
    return path
