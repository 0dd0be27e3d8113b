"""Starts a guest afresh from files, through launcher.py."""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress
from subprocess import PIPE, STDOUT

from keiki.engine.container import guest_network, linux, volume_mounts
from keiki.engine.container.berth import Berth
from keiki.engine.container.host import Host
from keiki.engine.container.id_ranges import ID_COUNT
from keiki.engine.container.threads import in_thread
from keiki.engine.interface import Wiring
from keiki.errors import EngineError
from keiki.guest.protocol import ADDRESS

_READY_SECONDS = 30
_POLL_SECONDS = 0.003


async def boot(host: Host, berth: Berth, wiring: Wiring | None) -> tuple[int, int]:
    """The host pid of the guest's first process, and a pidfd for it."""
    spec = {
        "cgroups": berth.cgroup.entrances(),
        "mount_namespace": berth.namespace,
        "network_namespace": host.network,
        "owner": berth.owner,
        "runtime": host.runtime_inside(host.runtime.digest),
        "meminfo": host.jail.inside(berth.meminfo),
        "argv": host.runtime.argv,
        "environment": dict(host.runtime.environment),
    }
    launcher = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "keiki.engine.container.launcher", json.dumps(spec)),
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT,
        pass_fds=[berth.namespace, host.network],
        start_new_session=True,
    )
    assert launcher.stdin and launcher.stdout
    try:
        if (said := await launcher.stdout.readline()) == b"unshared\n":
            for name in "uid_map", "gid_map":
                linux.write_text(f"/proc/{launcher.pid}/{name}", f"0 {berth.ids.first} {ID_COUNT}")
            await guest_network.prepare(launcher.pid, wiring)
            launcher.stdin.write(b"\n")
            said = b""
        said += await launcher.stdout.read()
    finally:
        launcher.stdin.close()
        await launcher.wait()
    if not said.strip().isdigit():
        cause = said.decode(errors="replace").strip("0123456789\n")[-500:]
        raise EngineError(f"The sandbox did not boot: {cause}")
    pidfd = os.pidfd_open(int(said))
    try:
        await _agent_listens(pidfd)
        if berth.mounts:
            await in_thread(volume_mounts.attach, host, berth, pidfd)
    except BaseException:
        os.close(pidfd)
        raise
    return int(said), pidfd


async def _agent_listens(pidfd: int) -> None:
    try:
        async with asyncio.timeout(_READY_SECONDS):
            while True:
                probe = guest_network.open_socket(pidfd, socket.AF_UNIX, socket.SOCK_STREAM)
                with probe, suppress(ConnectionRefusedError):
                    return probe.connect(ADDRESS)
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise EngineError(f"The sandbox's agent did not start in {_READY_SECONDS} s") from None
    except ProcessLookupError:
        raise EngineError("The sandbox's agent exited as it started") from None
