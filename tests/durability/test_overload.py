"""Memory runs short, under a budget or a control group's limit of the test's own."""

import json
import os
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from e2b import Sandbox

from tests.durability import support
from tests.harness import wait_until


@contextmanager
def limited(server, mib):
    """The kernel enforces this one, so a wrong move shows as an out-of-memory kill."""
    group = support.cgroup(server, "memory")
    unified = (group / "memory.max").exists()
    limit = group / ("memory.max" if unified else "memory.limit_in_bytes")
    limit.write_text(str(mib << 20))
    try:
        yield
    finally:
        limit.write_text("max" if unified else "-1")


def test_shared_pages_count_once_and_copies_past_capacity_fail_alone(start_server):
    server = start_server("--max-memory-mib", 256)
    client = support.Client(server)
    snapshot = client.snapshot(source := client.witness(128)[0])
    client.kill(source)
    source = client.create(templateID=snapshot)
    results = server.api.post(f"/sandboxes/{source}/fork", json={"count": 30}).json()
    codes = {each["error"]["error_code"] for each in results if "sandbox" not in each}
    assert codes == {"sandbox_capacity_unavailable"}
    assert 5 <= sum("sandbox" in each for each in results) < 30
    assert support.memory_used(server) < 256 << 20
    before = server.sandbox_ids()
    assert server.crucible.post(f"/snapshots/snap_{snapshot}/fork?count=30").status_code == 503
    assert server.sandbox_ids() == before


def test_the_largest_idle_sandbox_is_parked_and_wakes_on_use(keeper, client):
    source, secret = client.witness()
    small, large, attached = client.fork(source, 3)
    for sandbox, mib in (large, 100), (attached, 200), (small, 20):
        client.ask(sandbox, grow_mib=mib)
    client.ask(source)  # Now no other becomes idle before the large one, and is parked instead.
    command = Sandbox.connect(attached, **keeper.sdk).commands.run("sleep 1000", background=True)
    expiry = keeper.api.get(f"/sandboxes/{large}").json()["endAt"]
    unwritten = []

    def is_parked():
        unwritten.append(support.memory_unwritten(keeper))
        return client.state(large) == "paused"

    # A little less than the reserve is left, which is too little for a copy of the pages.
    with limited(keeper, (support.memory_taken(keeper) >> 20) * 8 // 7 - 12):
        wait_until(is_parked, "a sandbox to be parked", timeout=30)
        assert max(unwritten) < 20 << 20
        assert client.state(attached) == "running"
        assert client.ask(attached) == secret
        assert command.kill()
        client.kill(attached)
        assert client.ask(large) == secret
    assert keeper.api.get(f"/sandboxes/{large}").json()["endAt"] == expiry
    assert "parking: memory ran short" in client.log(large)


@pytest.mark.heavy
def test_waking_makes_room_for_the_pages_that_were_shared_too(keeper, client):
    source, secret = client.witness(100)
    (sleeper,) = client.fork(source)
    client.kill(source)
    keeper.cli("stop", "--pause")
    keeper.start()
    idle = client.witness(160)[0]

    def woken():  # Until the other has been idle for long enough, there is no room.
        return keeper.crucible.post(f"/sandboxes/sbx_{sleeper}/exec", json={"cmd": ["true"]})

    with limited(keeper, (support.memory_taken(keeper) >> 20) + 120):
        wait_until(lambda: woken().is_success, "it to wake", timeout=30)
        assert (client.state(idle), client.ask(sleeper)) == ("paused", secret)


def test_copies_that_all_diverge_are_parked_before_the_kernel_kills_one(keeper, client):
    diverge = (
        "import os, time\n"
        "while not os.path.exists('/tmp/go'): time.sleep(0.02)\n"
        "held = [(b'x' * (1 << 20), time.sleep(0.03)) for _ in range(64)]\n"
        "open('/tmp/done', 'w').close(); time.sleep(1000)"
    )
    source = client.create()
    client.run(source, "sh", "-c", 'python3 -c "$0" >/dev/null 2>&1 &', diverge)
    with limited(keeper, 900):
        copies = client.fork(source, 14)
        for copy in copies:
            client.shell(copy, "(sleep 0.5; touch /tmp/go) >/dev/null 2>&1 &")
        wait_until(lambda: "paused" in map(client.state, copies), "a parked copy", timeout=20)
        for copy in copies:
            wait_until(lambda c=copy: "done" in client.shell(c, "ls /tmp"), "its end", timeout=20)
            assert client.shell(copy, "pgrep -cf '^python3 -c import' || true") == "1"
            client.kill(copy)


def cpu_seconds(server):
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_thousand_live_sandboxes(keeper, client):
    source = client.create()
    sandboxes = [copy for _ in range(10) for copy in client.fork(source, 100)]
    time.sleep(10)
    before = cpu_seconds(keeper)
    time.sleep(20)
    idle = (cpu_seconds(keeper) - before) / 20
    seconds = []
    for sandbox in sandboxes[::10]:
        began = time.perf_counter()
        assert client.shell(sandbox, "hostname") == sandbox
        seconds.append(time.perf_counter() - began)
    used = json.loads(keeper.cli("df", "--json").stdout)["memory_used_bytes"]
    began = time.perf_counter()
    keeper.restart()
    restart = time.perf_counter() - began
    print(
        f"\nidle: {idle:.1%} of a core; a command: {statistics.median(seconds) * 1000:.0f} ms, at"
        f" most {max(seconds) * 1000:.0f}; memory: {used >> 20} MiB; restart: {restart:.1f} s"
    )
    assert all(client.shell(sandbox, "hostname") == sandbox for sandbox in sandboxes)
    assert idle < 0.05
