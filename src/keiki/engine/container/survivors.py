"""Finds the machines that an earlier daemon left running, and clears away all else that it left."""

import logging
import os
import re
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter

from keiki.engine.container import dump, linux
from keiki.engine.container.host import HELPERS, Host
from keiki.engine.container.manifest import Manifest, require_format
from keiki.engine.interface import Resources

FORMAT = 1
CAPTURING = "capturing"
"""A file that is in a machine's folder during a capture."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trace:
    """All that it takes to find a machine again. The core stores it."""

    name: str
    boot_id: str
    pid: int
    first_id: int
    resources: Resources
    runtime: str
    origin: str
    origin_manifest: Manifest
    """Without its regions. A fork's private checkpoint is described nowhere else."""
    format: int = FORMAT

    def encode(self) -> str:
        return _TRACE.dump_json(self).decode()

    @staticmethod
    def decode(text: str) -> "Trace":
        require_format(text, FORMAT, "The record of a running sandbox")
        return _TRACE.validate_json(text)

    @property
    def cause_of_loss(self) -> str:
        if self.boot_id != linux.boot_id():
            return "the host restarted while it was running"
        return "it ended while the server was down"


_TRACE = TypeAdapter(Trace)


def find(host: Host, traces: Collection[Trace]) -> dict[str, int]:
    """A pidfd for each traced machine that lives, by name. Every other machine is killed."""
    _await_old_helpers(host)
    found = {t.name: pidfd for t in traces if (pidfd := _revive(host, t)) is not None}
    for name in host.cgroup.names() - found.keys() - {HELPERS}:
        host.cgroup.child(name).destroy()
    return found


def _await_old_helpers(host: Host) -> None:
    """A dump whose daemon has gone unwinds by itself. Killing it would harm its guest."""
    deadline = time.monotonic() + dump.DEADLINE_SECONDS
    while pids := set(host.cgroup.child(HELPERS).pids()) - {host.first_zygote_pid}:
        if time.monotonic() > deadline:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _revive(host: Host, trace: Trace) -> int | None:
    cgroup, folder = host.cgroup.child(trace.name), host.pool.machines / trace.name
    if trace.boot_id != linux.boot_id() or not folder.exists():
        return None
    try:
        pidfd = os.pidfd_open(trace.pid)
    except OSError:
        return None
    with suppress(OSError):
        # The group is empty once the first process has gone, so a reused pid cannot mislead.
        if trace.pid in (pids := cgroup.pids()) and not _is_dying(trace.pid):
            cgroup.thaw()
            if (folder / CAPTURING).exists():
                _log.debug("Machine %s was left in a capture", trace.name)
                dump.recover(trace.pid, pids)
                (folder / CAPTURING).unlink()
            return pidfd
    os.close(pidfd)
    return None


def _is_dying(pid: int) -> bool:
    pending = re.search(r"^ShdPnd:\s*(\w+)", linux.read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return not pending or bool(int(pending[1], 16) >> (signal.SIGKILL - 1) & 1)
