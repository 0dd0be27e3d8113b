"""Cleans up after pytest however it ends, a SIGKILL included.

A process of its own. It reads the IDs of servers from standard input, and when that closes it
stops those still running and removes the scratch folder.
"""

import contextlib
import os
import select
import shutil
import signal
import sys

GRACE_SECONDS = 30


def stop(process):
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, number)
        if select.select([process], [], [], GRACE_SECONDS)[0]:
            return


def main(scratch):
    processes = []
    for line in sys.stdin:
        with contextlib.suppress(ProcessLookupError):
            processes.append(os.pidfd_open(int(line)))
    for process in processes:
        stop(process)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(sys.argv[1])
