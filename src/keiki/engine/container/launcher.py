"""A program that boots one guest, run by boot.py. It is alone in its process, so it may fork.

It says "unshared", waits for its ID maps, prints the guest's host pid and exits. Its output closes
when the guest has become the agent, or else carries the error.
"""

import json
import os
import resource
import signal
import socket
import sys
from typing import Any

from keiki.engine.container import guest_mounts, linux, seccomp

# chown, dac_override, fowner, fsetid, kill, setgid, setuid, setpcap, net_bind_service, sys_chroot,
# audit_write and setfcap: Docker's set, less net_raw and mknod.
_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 29, 31}
_NAMESPACES = (
    linux.CLONE_NEWUSER
    | linux.CLONE_NEWNS
    | linux.CLONE_NEWPID
    | linux.CLONE_NEWNET
    | linux.CLONE_NEWIPC
    | linux.CLONE_NEWUTS
    | linux.CLONE_NEWTIME
    | linux.CLONE_NEWCGROUP
)
_MOST = {
    resource.RLIMIT_NOFILE: 65536,
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_MEMLOCK: 8 << 20,
    # Either would let a guest run ahead of the host's own programs.
    resource.RLIMIT_RTPRIO: 0,
    resource.RLIMIT_NICE: 0,
}


def main(spec: dict[str, Any]) -> None:
    rules = seccomp.build()
    # Written by the host's root, this is also the lowest score that the guest can give itself.
    linux.write_text("/proc/self/oom_score_adj", "0")
    for entrance in spec["cgroups"]:
        linux.write_text(entrance, "0")
    linux.setns(spec["mount_namespace"], linux.CLONE_NEWNS)
    os.close(spec["mount_namespace"])
    os.setgroups([])
    linux.setns(spec["network_namespace"], linux.CLONE_NEWNET)
    os.close(spec["network_namespace"])
    # The namespace belongs to the machine's own user, as zygote.c arranges for a restore.
    linux.prctl(linux.PR_SET_SECUREBITS, linux.SECBIT_NO_SETUID_FIXUP)
    os.seteuid(spec["owner"])
    linux.unshare(_NAMESPACES)
    print("unshared", flush=True)
    if not sys.stdin.readline():
        return
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    os.setsid()
    os.umask(0o022)
    socket.sethostname("sandbox")
    last_capability = int(linux.read_text("/proc/sys/kernel/cap_last_cap"))
    guest_mounts.mount_all(spec["runtime"], spec["meminfo"])
    _shed_inheritance()
    rules.load()
    for capability in set(range(last_capability + 1)) - _CAPABILITIES:
        linux.prctl(linux.PR_CAPBSET_DROP, capability)
    sys.stderr = os.fdopen(os.dup(2), "w")
    null = os.open("/dev/null", os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    os.execve(spec["argv"][0], spec["argv"], spec["environment"])


def _shed_inheritance() -> None:
    for kind, most in _MOST.items():
        inherited = resource.getrlimit(kind)[1]
        value = most if inherited == resource.RLIM_INFINITY else min(inherited, most)
        resource.setrlimit(kind, (value, value))
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
