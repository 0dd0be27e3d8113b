"""Nothing accumulates, and a full disk refuses cleanly."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from keiki.engine.container.pool import RESERVE_BYTES
from tests.durability import support
from tests.harness import wait_until


def holdings(server):
    """What grows if a sandbox leaves anything behind."""
    process = Path(f"/proc/{server.pid}")
    targets = []
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(descriptor))
    return {
        "folders": support.stored(server),
        "control groups": len(support.machines(server)),
        "helper processes": len(support.helpers(server)),
        "mounts": len((process / "mountinfo").read_text().splitlines()),
        "namespaces": sum(
            target.startswith(("net:", "mnt:", "uts:", "pid:")) for target in targets
        ),
        # ID ranges, which hold a user namespace each, and database connections are kept for reuse.
        "descriptors": sum(not t.startswith("user:") and "keiki.db" not in t for t in targets),
    }


@pytest.mark.parametrize("rounds", [4, pytest.param(50, marks=pytest.mark.heavy)])
def test_rounds_of_fork_pause_resume_and_kill_leave_nothing(keeper, client, rounds):
    def go_round():
        source = client.create()
        client.shell(source, "head -c 1M /dev/urandom >/tmp/file")
        first, second = client.fork(source, 2)
        client.pause(first)
        client.pause(second)
        client.resume(first)
        client.shell(first, "test -s /tmp/file")
        client.kill(source, first, second)

    def settled():
        wait_until(lambda: not support.machines(keeper) and support.stored(keeper)[:2] == [0, 1])
        return holdings(keeper)

    go_round()
    before, used = settled(), support.disk_used(keeper)
    for _ in range(rounds):
        go_round()
    wait_until(lambda: all(settled()[name] <= before[name] for name in before), before, timeout=10)
    wait_until(lambda: support.disk_used(keeper) < used + (1 << 20), "the disk to be given back")


@pytest.mark.parametrize("room_mib", [-100, 16], ids=["in the reserve", "too little for the pages"])
def test_a_nearly_full_disk_refuses_and_harms_nothing(keeper, client, room_mib):
    source, secret = client.witness(48)
    support.disk_used(keeper)
    before, ballast = support.stored(keeper)[:2], support.pool(keeper) / "ballast"
    size = shutil.disk_usage(ballast.parent).free - RESERVE_BYTES - (room_mib << 20)
    try:
        with ballast.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
        for action in ["pause", "snapshots"] + ["fork"] * (room_mib < 0):
            reply = keeper.api.post(f"/sandboxes/{source}/{action}", json={})
            assert (reply.status_code, "data disk" in reply.text) == (503, True), reply.text
            assert (client.state(source), client.ask(source)) == ("running", secret)
    finally:
        ballast.unlink()
    assert (client.snapshots(), keeper.sandbox_ids()) == (set(), {source})
    wait_until(lambda: support.stored(keeper)[:2] == before, "the partial snapshots to go")
    wait_until(lambda: shutil.disk_usage(ballast.parent).free > size)
    client.pause(source)
    client.resume(source)
    assert client.ask(source) == secret
