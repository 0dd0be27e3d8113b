"""`keiki`, with a way to kill the daemon, its zygotes or its restores at the n-th step of its work.

A step is each edge between the daemon and the world: before and after any work on a thread (files,
control groups, the database), each message to CRIU or a zygote, each rename and each signal.
"""

import fcntl
import mmap
import os
import signal
import socket
import struct
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

VICTIMS = ("daemon", "zygote", "first zygote", "restore")
_PLAN = struct.Struct("3i")


class Plan:
    """Shared by the test and the daemon."""

    def __init__(self, path):
        self._fd, self._lock = os.open(path, os.O_RDWR | os.O_CREAT), threading.RLock()
        os.ftruncate(self._fd, _PLAN.size)
        self._memory = mmap.mmap(self._fd, _PLAN.size)

    def arm(self, victim="daemon", at_step=0):
        """Step 0 never comes."""
        with self._alone():
            _PLAN.pack_into(self._memory, 0, 0, at_step, VICTIMS.index(victim))

    def disarm(self):
        """Returns the number of steps since `arm`."""
        with self._alone():
            struct.pack_into("i", self._memory, 4, 0)
            return _PLAN.unpack_from(self._memory)[0]

    def step(self):
        """The victim, if its time has come."""
        with self._alone():
            steps, at_step, victim = _PLAN.unpack_from(self._memory)
            struct.pack_into("i", self._memory, 0, steps + 1)
        return VICTIMS[victim] if steps + 1 == at_step else None

    @contextmanager
    def _alone(self):
        """Otherwise the test and the daemon can disagree on whether the step came."""
        with self._lock:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)


def main():
    from keiki.cli import main as keiki
    from keiki.engine.container.zygote import Zygote

    plan = Plan(sys.argv.pop(1))
    zygotes, restores = weakref.WeakSet(), weakref.WeakSet()

    def pids_of(victim):
        if victim == "daemon":
            return [os.getpid()]
        if victim == "restore":
            return [worker.pid for worker in list(restores) if worker.channel.fileno() >= 0]
        living = [zygote.pid for zygote in list(zygotes) if zygote.alive]
        daemon = os.getpid()
        return [pid for pid in living if (parent_of(pid) == daemon) == (victim == "first zygote")]

    def step():
        if victim := plan.step():
            for pid in filter(None, pids_of(victim)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def stepping(function):
        def wrapped(*arguments, **options):
            step()
            result = function(*arguments, **options)
            step()
            return result

        return wrapped

    def noting(function, notes, pick):
        def wrapped(*arguments, **options):
            notes.add(pick(arguments[0], result := function(*arguments, **options)))
            return result

        return wrapped

    submit, send = ThreadPoolExecutor.submit, socket.socket.send
    ThreadPoolExecutor.submit = lambda pool, work, *rest: submit(pool, stepping(work), *rest)
    socket.socket.send = lambda self, *rest: (
        stepping(send) if self.type == socket.SOCK_SEQPACKET else send
    )(self, *rest)
    for module, name in (socket, "send_fds"), (os, "rename"), (signal, "pidfd_send_signal"):
        setattr(module, name, stepping(getattr(module, name)))
    Zygote.__init__ = noting(Zygote.__init__, zygotes, lambda zygote, _: zygote)
    Zygote.fork_restore = noting(Zygote.fork_restore, restores, lambda _, worker: worker)
    keiki()


def parent_of(pid):
    with suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[1])
    return None


if __name__ == "__main__":
    main()
