"""Cleans up after pytest however it ends, a SIGKILL included.

A process of its own. It reads the IDs of servers from standard input, and when that closes it
stops those still running, ends the machines of engines that were killed, and removes
the scratch folder.
"""

import asyncio
import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.harness.isolation import mount_folders

GRACE_SECONDS = 30


def stop(process):
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, number)
        if select.select([process], [], [], GRACE_SECONDS)[0]:
            return


def end_machines(scratch):
    """An engine that opens a folder kills whatever its last owner left running."""
    from keiki.engine.container.engine import ContainerEngine, isolate_mounts
    from keiki.images import prepare

    async def reopen(data_dir):
        images = prepare()
        engine = ContainerEngine(data_dir, images.criu, images.runtime)
        await engine.open(keep=())
        await engine.close()

    isolate_mounts()
    mount_folders(scratch)
    for pool in [*scratch.glob("folders/*/pool"), *scratch.glob("folders/server-*/data/pool")]:
        asyncio.run(reopen(pool.parent))


def main(scratch):
    processes = []
    for line in sys.stdin:
        with contextlib.suppress(ProcessLookupError):
            processes.append(os.pidfd_open(int(line)))
    for process in processes:
        stop(process)
    try:
        end_machines(scratch)
    finally:
        subprocess.run(["umount", "--lazy", scratch / "folders"], check=False)
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
