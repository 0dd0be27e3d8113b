"""Brings a checkpoint's processes back to life in a berth."""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from keiki.engine.container import (
    guest_mounts,
    guest_network,
    guest_processes,
    jail,
    linux,
    mending,
    metrics,
    staging,
    volume_mounts,
)
from keiki.engine.container.berth import Berth
from keiki.engine.container.criu_rpc import CriuDiedError, CriuFailedError, Operation, converse
from keiki.engine.container.host import Host
from keiki.engine.container.threads import in_thread
from keiki.engine.container.zygote import Surroundings, Zygote
from keiki.engine.interface import Wiring
from keiki.errors import EngineError

Parking = Callable[[], Awaitable[Wiring | None]]
"""Holds a restore that is all but done, and then gives the wiring in place of the usual one."""


async def restore(
    host: Host, berth: Berth, zygote: Zygote, wiring: Wiring | None, parking: Parking | None
) -> tuple[int, int]:
    """The host pid of the guest's first process, and a pidfd for it."""
    checkpoint, memory = berth.origin, berth.origin.manifest.memory
    assert memory
    volumes = await in_thread(volume_mounts.offer, host, berth) if memory.holds else []
    with ExitStack() as stack:
        entrances = [
            stack.enter_context(linux.opened(path, os.O_WRONLY))
            for path in berth.cgroup.entrances()
        ]
        into = Surroundings(berth.namespace, entrances, berth.owner)
        plain = host.plain and not memory.regions
        tasks = staging.tasks(checkpoint.images)
        worker = zygote.fork_restore(into, tasks, plain=plain, locks_network=memory.locks_network)
    first: list[int] = []

    async def namespaces_exist(pid: int) -> None:
        first.extend([pid, os.pidfd_open(pid)])
        guest_processes.set_hostname(first[1], memory.hostname)
        await guest_network.prepare(pid, wiring)

    async def restored(_: int) -> None:
        if parking:
            await guest_network.prepare(first[0], await parking())
        host.headroom.require_calm()
        if berth.mounts:  # CRIU ignores a failure of the later hook.
            await in_thread(volume_mounts.attach, host, berth, first[1])

    async def about_to_run(_: int) -> None:
        if mending.is_needed(checkpoint.images):
            await in_thread(mending.mend, berth, first[0], host.scratch)

    try:
        await converse(
            worker,
            Operation.RESTORE,
            berth.ids.work,
            {
                "setup-namespaces": namespaces_exist,
                "post-restore": restored,
                "pre-resume": about_to_run,
            },
            root=jail.ROOT,
            images_dir=host.jail.inside(checkpoint.images),
            external=volumes
            + guest_mounts.restore_externals(
                host.runtime_inside(memory.runtime), host.jail.inside(berth.meminfo)
            ),
        )
        moved, copied = worker.regions_placed
        if moved + copied != len(memory.regions):
            raise EngineError(f"CRIU took {moved + copied} of {len(memory.regions)} memory regions")
    except BaseException as error:
        if first:
            os.close(first[1])
        if isinstance(error, CriuFailedError | CriuDiedError):
            cause = "it ran out of memory" if berth.cgroup.oom_kills() else error
            raise EngineError(f"The sandbox could not be restored: {cause}") from None
        raise
    finally:
        worker.close()
    metrics.REGIONS_PLACED.labels("moved").inc(moved)
    metrics.REGIONS_PLACED.labels("copied").inc(copied)
    metrics.RESTORED_BYTES.labels("shared").inc(memory.shared_bytes)
    metrics.RESTORED_BYTES.labels("plain").inc(memory.plain_bytes)
    return first[0], first[1]
