"""Says which process, and what of it, keeps a guest from being dumped."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from keiki.engine.container import guest_processes, linux

_PROCESS = re.compile(r"\(pid: (\d+)\)|non-zombie (\d+)|seize (?:task )?(\d+)|task (\d+)")
_TRACER = re.compile(r"^TracerPid:\t(\d+)", re.MULTILINE)
# CRIU's words, with the socket's inode where it gives one, and ours.
_RESOURCES = {
    r"write queue on an in-flight socket (?:0x)?(\w+)": (
        "has sent data on a unix connection that its server has not accepted"
    ),
    r"closed in-flight socket to (?:0x)?(\w+)": (
        "has not accepted a unix connection whose client has closed it"
    ),
    r"corked dgram socket (\w+)": "has a corked UDP socket",
    r"netlink: The socket has data to read": "has a netlink socket with unread messages",
    r"Unable too cut": "has renamed a unix socket that it bound to a relative path",
    r"Control messages in queue": "has unread credentials in a unix socket",
    r"fsnotify: \sCan't dump that handle": "has an inotify watch on a deleted folder or file",
}


def explain(errors: Sequence[str], host_pids: Sequence[int]) -> str:
    """`errors` are CRIU's, which know processes by their host pids."""
    if not errors:
        return "CRIU failed and logged no cause"
    named = (int("".join(found)) for line in errors for found in _PROCESS.findall(line))
    with suppress(OSError):  # it may have ended since
        if errors[0].startswith("Zombies with threads"):
            for pid in filter(_main_thread_has_ended, host_pids):
                return f"{name(pid)} has threads that outlive its main thread"
        if host_pid := next((pid for pid in named if _is_among(pid, host_pids)), None):
            return f"{name(host_pid)} {_resource(host_pid, errors[0], host_pids)}"
    return "; ".join(list(dict.fromkeys(errors))[:3])


def _is_among(thread: int, host_pids: Sequence[int]) -> bool:
    with suppress(OSError):
        return any(int(task) in host_pids for task in os.listdir(f"/proc/{thread}/task"))
    return False


def _main_thread_has_ended(host_pid: int) -> bool:
    status = linux.read_text(f"/proc/{host_pid}/status")
    return "\nState:\tZ" in status and "\nThreads:\t1\n" not in status


def name(host_pid: int) -> str:
    command = linux.read_text(f"/proc/{host_pid}/comm").removesuffix("\n")
    return f"process {guest_processes.guest_pid(host_pid)} ({command!r})"


def _resource(host_pid: int, error: str, host_pids: Sequence[int]) -> str:
    tracer = int(_TRACER.findall(linux.read_text(f"/proc/{host_pid}/status"))[0])
    if tracer and _is_among(tracer, host_pids):
        return f"is being traced by {name(tracer)}"
    for pattern, words in _RESOURCES.items():
        if found := re.search(pattern, error):
            target = f"socket:[{int(found[1], 16)}]" if found.groups() else None
            fds = [fd for fd, link in guest_processes.descriptors(host_pid) if link == target]
            return f"{words} (descriptor {fds[0]})" if fds else words
    return f"has something that cannot be carried: {error}"
