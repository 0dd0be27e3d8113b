"""skopeo and umoci, each run in a jail, because they parse what a client or a registry sends."""

import asyncio
import os
import re
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from keiki.errors import CapacityError, HostError, KeikiError
from keiki.images.oci.gateway import PROXY_ADDRESS, Gateway

NOBODY = 65534
RESERVE_BYTES = 1 << 30
"""What an image must leave free on the disk, however well it compresses."""

_RESERVE_INODES = 100_000
_PATH = "/usr/local/bin:/usr/bin:/usr/sbin"
_JAIL = str(Path(__file__).with_name("jail.py"))
_NAMESPACES = ("unshare", "--mount", "--net", "--ipc", "--pid", "--kill-child")
_ONLINE = (f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
# Unpacking sets owners, but can neither leave the jail nor write overlayfs's attributes.
_OFFLINE = ("--bounding-set=-all,+chown,+dac_override,+fowner,+fsetid,+setfcap,+mknod",)
_WATCH_SECONDS = 0.1
_LOG_LINE = re.compile(r'.*level=fatal msg="(.*)"', re.DOTALL)


class ImageError(KeikiError):
    """A registry or an archive did not give a usable image."""


def require_room(folder: Path) -> None:
    disk = os.statvfs(folder)
    out_of_inodes = disk.f_files and disk.f_favail < min(_RESERVE_INODES, disk.f_files // 10)
    if disk.f_bavail * disk.f_frsize < RESERVE_BYTES or out_of_inodes:
        raise CapacityError(
            f"The server's disk has less than {RESERVE_BYTES >> 30} GiB free, or few inodes",
            hint="Delete images, templates or snapshots.",
        )


async def run(folder: Path, argv: Sequence[str], gateway: Gateway | None = None) -> bytes:
    """What the tool prints. It sees `folder`/work as /work, and has no network but `gateway`."""
    setpriv, program = (shutil.which(name, path=_PATH) for name in ("setpriv", argv[0]))
    if not (setpriv and program):
        raise HostError(f"{argv[0]} is not installed.", hint="apt-get install skopeo umoci")
    env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"socks5://{PROXY_ADDRESS}")
    if gateway and (bundle := os.environ.get("SSL_CERT_FILE")):
        shutil.copyfile(bundle, folder / "work/trusted.pem")  # It may lie anywhere on the host.
        env["SSL_CERT_FILE"] = "/work/trusted.pem"
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(setpriv, "--pdeathsig=KILL", *_NAMESPACES, sys.executable, "-I", "-S", _JAIL),
                *(str(folder), str(theirs.fileno()), *(gateway.addresses if gateway else ()), "--"),
                *(
                    setpriv,
                    "--no-new-privs",
                    "--pdeathsig=KILL",
                    *(_ONLINE if gateway else _OFFLINE),
                ),
                *(program, *argv[1:]),
                env={"PATH": _PATH, "HOME": "/work", "TMPDIR": "/work", **env},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        talk = asyncio.create_task(process.communicate())
        serving = asyncio.create_task(_serve(ours, gateway))
        try:
            while not (await asyncio.wait([talk], timeout=_WATCH_SECONDS))[0]:
                require_room(folder)
        finally:
            serving.cancel()
            with suppress(ProcessLookupError):
                process.kill()
            await asyncio.wait([talk, serving])
    output, complaint = talk.result()
    if process.returncode:
        text = complaint.decode(errors="replace").strip()
        text = _LOG_LINE.sub(r"\1", text).replace('\\"', '"').removeprefix("\u2a2f ")
        raise ImageError(text[-1000:])
    return output


async def _serve(channel: socket.socket, gateway: Gateway | None) -> None:
    if gateway is None:
        return
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(channel, arrived.set)
    try:
        await arrived.wait()
    finally:
        loop.remove_reader(channel)
    _, descriptors, _, _ = socket.recv_fds(channel, 1, len(gateway.addresses))
    with ExitStack() as stack:
        await gateway.serve([stack.enter_context(socket.socket(fileno=fd)) for fd in descriptors])
