"""One run of CRIU's dump: freezes a guest, describes it in images, and lets it go on."""

import asyncio
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from keiki.engine.container import criu_images, guest_mounts, linux, volume_mounts
from keiki.engine.container.berth import Berth
from keiki.engine.container.criu_rpc import CriuDiedError, Operation, converse
from keiki.engine.container.host import Host
from keiki.engine.container.pool import run
from keiki.engine.container.threads import in_thread
from keiki.engine.container.zygote import Worker
from keiki.errors import EngineError, HostError

DEADLINE_SECONDS = 120
_SEIZE_SECONDS = 10
_MAX_DELETED_FILE = (1 << 32) - 1
_TCP_REPAIR, _REPAIR_OFF_NO_PROBE = 19, -1


async def dump(
    host: Host,
    berth: Berth,
    pid: int,
    folder: Path,
    *,
    lock_network: bool,
    short_of_memory: bool,
    held: bool,
    when_frozen: Callable[[Worker], Awaitable[None]],
    when_dumped: Callable[[], Awaitable[None]],
) -> None:
    """Writes `folder`/images. The guest stays frozen through both callbacks.

    A guest that is `held` in its control group is taken from there, without running in between.
    """
    images = folder / "images"
    images.mkdir()
    if short_of_memory:  # Under cgroup v1, pages on their way to the disk can cause an OOM kill.
        linux.write_through(images)
    volumes = volume_mounts.dump_externals(pid)
    zygote = await host.empty_zygote()
    nftables, host.has_probed = lock_network or not host.has_probed, True
    with linux.opened(f"/proc/{pid}/ns/uts", 0) as uts:
        worker = zygote.fork_dump(berth.owner, uts, plain=host.plain, locks_network=nftables)
    loop = asyncio.get_running_loop()
    deadline = loop.call_later(DEADLINE_SECONDS, _kill, worker)

    freezer = f"/proc/{os.getpid()}/root{berth.cgroup.folders['freezer']}"  # from the jail

    async def dumped(_: int) -> None:
        deadline.cancel()
        await when_dumped()

    try:
        await converse(
            worker,
            Operation.DUMP,
            folder,
            {"network-lock": lambda _: when_frozen(worker), "post-dump": dumped},
            pid=pid,
            images_dir=host.jail.inside(images),
            leave_running=True,
            freeze_cgroup=freezer if held else None,
            link_remap=True,
            tcp_skip_in_flight=True,
            ghost_limit=_MAX_DELETED_FILE,
            timeout=_SEIZE_SECONDS,
            network_lock=criu_images.LOCK_WITH_NFTABLES
            if lock_network
            else criu_images.LOCK_NOTHING,
            external=guest_mounts.dump_externals() + volumes,
        )
    except CriuDiedError as error:
        await in_thread(recover, pid, berth.cgroup.pids())
        if loop.time() >= deadline.when():
            raise EngineError(f"The dump did not finish in {DEADLINE_SECONDS} s") from error
        raise
    finally:
        deadline.cancel()
        worker.close()
        if held:  # CRIU freezes it again, and a further try needs it to have moved on.
            berth.cgroup.thaw()


def recover(pid: int, host_pids: list[int]) -> None:
    """Undo what a dump that was killed leaves behind: sockets in repair, and the network lock."""
    for host_pid in host_pids:
        with suppress(OSError):
            _end_repair(host_pid)
    with suppress(HostError):  # the guest may have ended
        run("nsenter", f"--net=/proc/{pid}/ns/net", "nft", "flush", "ruleset")


def _end_repair(host_pid: int) -> None:
    pidfd = os.pidfd_open(host_pid)
    try:
        for name in os.listdir(f"/proc/{host_pid}/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/{host_pid}/fd/{name}").startswith("socket:"):
                    with socket.socket(fileno=linux.take_descriptor(pidfd, int(name))) as taken:
                        if taken.getsockopt(socket.IPPROTO_TCP, _TCP_REPAIR):
                            taken.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, _REPAIR_OFF_NO_PROBE)
    finally:
        os.close(pidfd)


def _kill(worker: Worker) -> None:
    if worker.pid:
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)
