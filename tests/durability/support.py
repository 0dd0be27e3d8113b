"""What a server holds on the host, and a sandbox whose state can be checked."""

import json
import os
from contextlib import suppress
from pathlib import Path

from tests.harness import wait_until

# Holds a secret in memory only, and talks to itself over TCP, so that broken sockets show.
WITNESS = r"""
import hashlib, os, socket, sys
heap = bytearray(os.urandom(1 << 20)) * int(sys.argv[1])
listener = socket.create_server(("127.0.0.1", 7000))
near = socket.create_connection(("127.0.0.1", 7000))
far = listener.accept()[0]
if os.fork():
    os._exit(0)
os.closerange(0, 3)
grown = []
while True:
    with listener.accept()[0] as client:
        if mib := int(client.recv(16)):
            grown.append(os.urandom(1 << 20) * mib)
        near.sendall(b"x")
        assert far.recv(1) == b"x"
        client.sendall(hashlib.sha1(memoryview(heap)[::4099].tobytes()).hexdigest().encode())
"""


class Client:
    """Both listeners by plain HTTP, with bare IDs."""

    def __init__(self, server):
        self.server = server

    def create(self, **fields):
        body = {"templateID": "base", "timeout": 3000, **fields}
        return self._post("/v2/sandboxes", body)["sandboxID"]

    def witness(self, mib=1, **fields):
        """A sandbox, and what `ask` must give for it and for all its descendants."""
        sandbox = self.create(**fields)
        self.run(sandbox, "python3", "-c", WITNESS, str(mib))
        return sandbox, self.ask(sandbox)

    def ask(self, sandbox, grow_mib=0):
        return self.shell(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/7000; echo {grow_mib} >&3; cat <&3")

    def shell(self, sandbox, script):
        return self.run(sandbox, "bash", "-ec", script)

    def run(self, sandbox, *argv):
        done = self.server.crucible.exec(f"sbx_{sandbox}", *argv)
        assert done.exit_code == 0, done
        return done.stdout.decode().strip()

    def fork(self, sandbox, count=1):
        results = self._post(f"/sandboxes/{sandbox}/fork", {"count": count, "timeout": 3000})
        assert all("sandbox" in result for result in results), results
        return [result["sandbox"]["sandboxID"] for result in results]

    def snapshot(self, sandbox, **fields):
        return self._post(f"/sandboxes/{sandbox}/snapshots", fields)["snapshotID"].split(":")[0]

    def pause(self, sandbox):
        self._post(f"/sandboxes/{sandbox}/pause", {})

    def resume(self, sandbox):
        self._post(f"/v2/sandboxes/{sandbox}/connect", {"timeout": 3000})

    def kill(self, *sandboxes):
        for sandbox in sandboxes:
            assert self.server.api.delete(f"/sandboxes/{sandbox}").status_code == 204

    def delete_snapshot(self, snapshot):
        assert self.server.api.delete(f"/templates/{snapshot}").status_code == 204

    def snapshots(self):
        return {s["snapshotID"].split(":")[0] for s in self.server.api.get("/snapshots").json()}

    def state(self, sandbox):
        return self.server.api.get(f"/sandboxes/{sandbox}").json().get("state")

    def log(self, sandbox):
        return self.server.api.get(f"/sandboxes/{sandbox}/logs").text

    def clear(self):
        self.kill(*self.server.sandbox_ids())
        for snapshot in self.snapshots():
            self.delete_snapshot(snapshot)

    def _post(self, path, body):
        reply = self.server.api.post(path, json=body)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None


def pool(server):
    """It is mounted in the server's namespace only."""
    return Path(f"/proc/{server.pid}/root{server.data_dir}/pool")


def cgroup(server, controller="pids"):
    status = server.data_dir.stat()
    note = Path(f"/run/keiki/keiki-{status.st_dev}-{status.st_ino}.json")
    return Path(json.loads(note.read_text())[controller])


def machines(server):
    """The host pids in each machine's control group, by its name."""
    found = {}
    for group in cgroup(server).iterdir():
        if group.is_dir() and group.name != "helpers":
            try:
                found[group.name] = pids_in(group)
            except OSError:
                continue
    return found


def is_guest(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return os.readlink(f"/proc/{pid}/ns/pid") != os.readlink("/proc/self/ns/pid")
    return None


def guests(server):
    """Without CRIU, which stays in a machine's group for a moment after a restore."""
    return [pid for pids in machines(server).values() for pid in pids if is_guest(pid)]


def helpers(server):
    return pids_in(cgroup(server) / "helpers")


def pids_in(group):
    return [int(pid) for pid in (group / "cgroup.procs").read_text().split()]


def disk_used(server):
    """Once what was deleted is gone."""
    wait_until(lambda: not os.listdir(pool(server) / "trash"), "the trash to be emptied")
    status = os.statvfs(pool(server))
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def stored(server):
    """How many machines, checkpoints and layers have a folder."""
    return [len(os.listdir(pool(server) / part)) for part in ("m", "shared/checkpoints", "l")]


def memory_used(server):
    """By the kernel's account: the anonymous memory of all machines and zygotes."""
    stat = (cgroup(server, "memory") / "memory.stat").read_text().split()
    return int(stat[stat.index("total_rss" if "total_rss" in stat else "anon") + 1])


def memory_taken(server):
    """All that counts against a limit and cannot be taken back, the kernel's own included."""
    group = cgroup(server, "memory")
    usage = next(f for n in ("current", "usage_in_bytes") if (f := group / f"memory.{n}").exists())
    lines = (line.split() for line in (group / "memory.stat").read_text().splitlines())
    cache = {name.removeprefix("total_"): int(n) for name, n in lines if "active_file" in name}
    return int(usage.read_text()) - sum(cache.values())


def memory_unwritten(server):
    """What waits for the disk, which the kernel cannot take back either."""
    lines = (cgroup(server, "memory") / "memory.stat").read_text().splitlines()
    names = "total_dirty", "total_writeback", "file_dirty", "file_writeback"
    return sum(int(size) for name, size in map(str.split, lines) if name in names)


def owners(server):
    """The host user that each guest's root is."""
    maps = (Path(f"/proc/{pid}/uid_map") for pid in guests(server))
    return {int(file.read_text().split()[1]) for file in maps}
