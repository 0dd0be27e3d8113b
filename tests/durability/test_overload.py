"""Memory runs short, under a budget or a control group's limit of the test's own."""

import json
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException

from tests.durability import support
from tests.e2b.support import refusal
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
    source, secret = client.witness(60)
    snapshot = client.snapshot(source)
    small, large, attached = (client.create(templateID=snapshot) for _ in range(3))
    for sandbox, mib in (large, 100), (attached, 200), (small, 20):
        client.ask(sandbox, grow_mib=mib)
    client.ask(source)  # Now no other becomes idle before the large one, and is parked instead.
    command = Sandbox.connect(attached, **keeper.sdk).commands.run("sleep 1000", background=True)
    expiry = keeper.api.get(f"/sandboxes/{large}").json()["endAt"]
    unwritten, disk = [], support.disk_used(keeper)

    def is_parked():
        unwritten.append(support.memory_unwritten(keeper))
        return client.state(large) == "paused"

    # A little less than the reserve is left, which is too little for a copy of the pages.
    with limited(keeper, (support.memory_taken(keeper) >> 20) * 8 // 7 - 12):
        wait_until(is_parked, "a sandbox to be parked", timeout=30)
        assert max(unwritten) < 20 << 20
        assert support.disk_used(keeper) - disk < 120 << 20, "it wrote its snapshot's pages too"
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


DIVERGE = """
import sys, time
time.sleep(1)
held = []
for step in range(16):
    held.append(bytes([step]) * (int(sys.argv[1]) << 16))
    print(step, flush=True)
time.sleep(2)
assert all(part.count(step) == len(part) for step, part in enumerate(held))
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("limit", "count", "mib"),
    [(1280, 8, 176), pytest.param(4096, 100, 96, marks=pytest.mark.heavy)],
)
def test_copies_that_all_diverge_at_full_speed_take_turns(keeper, client, limit, count, mib):
    source, secret = client.witness(64)
    copies = [Sandbox.connect(copy, **keeper.sdk) for copy in client.fork(source, count)]

    def diverge(copy):
        done = copy.commands.run(f'python3 -c "$CODE" {mib}', envs={"CODE": DIVERGE}, timeout=600)
        return done.stdout.split()

    with limited(keeper, limit), ThreadPoolExecutor(count) as pool:
        assert list(pool.map(diverge, copies)) == [list(map(str, range(16)))] * count
    logs = [client.log(copy.sandbox_id) for copy in copies]
    assert any("parking: memory ran short" in log for log in logs)
    assert not any("Out of memory" in log for log in logs)
    assert all(client.ask(copy.sandbox_id) == secret for copy in copies)


def test_one_system_call_that_outruns_the_brake_costs_only_its_command(keeper, client):
    bystander, secret = client.witness()
    sandbox = client.create()
    populate = "import mmap; mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
    with limited(keeper, 400):
        assert keeper.crucible.exec(f"sbx_{sandbox}", "python3", "-c", populate).exit_code != 0
    wait_until(lambda: "because the host ran out" in client.log(sandbox), "the cause")
    assert client.shell(sandbox, "echo alive") == "alive"
    assert client.ask(bystander) == secret


GROW_ON_CUE = """
import time
held = b"x" * (250 << 20)
open("/tmp/ready", "w")
open("/tmp/cue").read()
time.sleep(0.05)
more = [b"y" * (8 << 20) for _ in range(75)]
"""


def test_a_sandbox_that_grows_while_it_is_forked_is_not_killed(keeper, client):
    *_, source = (client.witness(mib)[0] for mib in (400, 400, 100))
    client.shell(source, "mkfifo /tmp/cue")
    with ThreadPoolExecutor() as pool:
        growing = pool.submit(client.run, source, "python3", "-c", GROW_ON_CUE)
        client.shell(source, "until [ -e /tmp/ready ]; do sleep 0.1; done")
        with limited(keeper, (support.memory_taken(keeper) >> 20) + 480):
            client.shell(source, "echo > /tmp/cue")
            keeper.api.post(f"/sandboxes/{source}/fork", json={"count": 1})  # It may be refused.
            growing.result()


def test_copies_that_grow_from_their_first_moment(keeper, client):
    grow = (
        "import os, time\n"
        "name = os.uname().nodename\n"
        "open('/tmp/ready', 'w').close()\n"
        "while os.uname().nodename == name: time.sleep(0.002)\n"
        "held = b'x' * (200 << 20); time.sleep(1000)"
    )
    source = client.create()
    client.run(source, "sh", "-c", 'python3 -c "$0" >/dev/null 2>&1 &', grow)
    wait_until(lambda: "ready" in client.shell(source, "ls /tmp"))
    with limited(keeper, 1280):
        body = {"count": 60, "timeout": 3000}
        results = keeper.api.post(f"/sandboxes/{source}/fork", json=body).json()
        copies = [each["sandbox"]["sandboxID"] for each in results if "sandbox" in each]
        if len(copies) > 5:
            wait_until(lambda: "paused" in map(client.state, copies), "a parked copy")
    codes = {each["error"]["error_code"] for each in results if "error" in each}
    assert copies
    assert codes <= {"sandbox_capacity_unavailable"}
    assert not any("Out of memory" in client.log(copy) for copy in copies)


class Crowd:
    """Two commands that do not both fit, so that one is parked with its stream open."""

    def __init__(self, server):
        self.client, commands = support.Client(server), {}
        self.snapshot = self.client.snapshot(first := self.client.create())
        for name in first, self.client.create():
            script = "held = b'x' * (140 << 20); print(input(), len(held))"
            sandbox = Sandbox.connect(name, **server.sdk)
            command = sandbox.commands.run(f'python3 -c "{script}"', background=True, stdin=True)
            commands[name] = sandbox, command
        wait_until(lambda: "paused" in map(self.client.state, commands), "a parked sandbox")
        self.parked, self.other = sorted(commands, key=self.client.state)
        self.sandbox, self.command = commands[self.parked]


@pytest.fixture(scope="module")
def small_server(start_session_server):
    return start_session_server("--max-memory-mib", 256, "--spares=0")


@pytest.fixture
def crowd(small_server):
    yield Crowd(small_server)
    support.Client(small_server).clear()


def test_a_parked_sandbox_with_a_stream_wakes_once_there_is_room(crowd):
    crowd.client.kill(crowd.other)
    wait_until(lambda: crowd.client.state(crowd.parked) == "running", "it to wake")
    crowd.sandbox.commands.send_stdin(crowd.command.pid, "still\n")
    assert crowd.command.wait().stdout == f"still {140 << 20}\n"


def test_a_request_waits_for_the_room_that_a_busy_sandbox_has(crowd):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(crowd.client.shell, crowd.parked, "echo awake")
        assert not wait([answer], timeout=0.5).done
        crowd.client.kill(crowd.other)
        assert answer.result() == "awake"


@pytest.mark.parametrize("action", ["kill", "pause", "rollback"])
def test_the_stream_of_a_parked_sandbox_ends_with_it(crowd, small_server, action):
    if action == "rollback":
        path, body = f"/sandboxes/{crowd.parked}/rollback", {"snapshotID": crowd.snapshot}
        small_server.api.post(path, json=body).raise_for_status()
    else:
        getattr(crowd.client, action)(crowd.parked)
    with pytest.raises(SandboxException) as raised:
        crowd.command.wait()
    assert "exceeding 'timeout'" not in str(raised.value)


def test_the_stream_of_a_sandbox_that_can_never_fit_ends_with_the_cause(small_server):
    client = support.Client(small_server)
    client.create()
    sandbox = Sandbox.connect(client.create(), **small_server.sdk)
    with pytest.raises(SandboxException, match="no memory left to wake it"):
        sandbox.commands.run(
            "python3 -c \"import time; held = b'x' * (300 << 20); time.sleep(99)\""
        )
    client.clear()


def test_a_snapshot_is_not_loaded_past_the_budget(small_server):
    client = support.Client(small_server)
    sandbox, secret = client.witness(100)
    snapshot = client.snapshot(sandbox)
    client.shell(sandbox, "pkill python3")
    # A stream keeps it from being parked. The snapshot's memory is dropped to make room for it.
    hog = Sandbox.connect(client.create(), **small_server.sdk)
    script = "held = b'x' * (180 << 20); print(flush=True); input()"
    next(iter(command := hog.commands.run(f'python3 -c "{script}"', background=True, stdin=True)))
    wait_until(lambda: support.memory_used(small_server) < 230 << 20, "the snapshot to be dropped")

    def roll_back():
        client.shell(sandbox, "true")
        path = f"/sandboxes/{sandbox}/rollback"
        return small_server.api.post(path, json={"snapshotID": snapshot})

    assert "MiB of memory" in refusal(roll_back(), 503)
    assert command.kill()
    wait_until(lambda: roll_back().is_success, "the rollback to fit")
    assert client.ask(sandbox) == secret
    client.clear()


def test_the_brake_is_restarted_and_leaves_nothing_frozen_if_the_server_dies(keeper, client):
    def brake():
        children = Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children").read_text().split()
        for pid in children:
            with suppress(OSError):
                if b"brake_watch" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return int(pid)
        return None

    def frozen():
        group = support.cgroup(keeper, "freezer")
        names = "freezer.self_freezing", "cgroup.freeze"
        return any((group / n).exists() and (group / n).read_text() == "1\n" for n in names)

    sandbox, secret = client.witness(200)
    os.kill(first := wait_until(brake), signal.SIGKILL)
    wait_until(lambda: brake() not in (None, first), "a new brake")
    os.kill(keeper.pid, signal.SIGSTOP)
    try:
        with limited(keeper, (support.memory_taken(keeper) >> 20) + 10):
            wait_until(frozen, "the brake to act")
    finally:
        keeper.stop(signal.SIGKILL)
    wait_until(lambda: not frozen(), "the brake to let go")
    keeper.start()
    assert client.ask(sandbox) == secret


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
