"""Deep trees, deltas, and space that comes back."""

import signal
import statistics
import time

import pytest

from tests.durability import support
from tests.harness import wait_until

MIB = 1 << 20
heavy = pytest.mark.heavy

# SQLite refuses to write once the number of its file's inode changes.
DATABASE = r"""
import os, socket, sqlite3
db = sqlite3.connect("/tmp/db", isolation_level=None)
db.execute("create table t (x)")
listener = socket.create_server(("127.0.0.1", 7001))
if os.fork():
    os._exit(0)
os.closerange(0, 3)
while True:
    with listener.accept()[0] as client:
        db.execute("insert into t values (1)")
        client.sendall(b"%d" % db.execute("select count(*) from t").fetchone())
"""
INSERT = "cat </dev/tcp/127.0.0.1/7001"


def depth(client, sandbox):
    return client.shell(sandbox, "head -1 /proc/mounts").count("/f")


def report(what, seconds):
    tenth = len(seconds) // 10
    first, last = (statistics.median(part) * 1000 for part in (seconds[:tenth], seconds[-tenth:]))
    print(f"\n{what}: median {first:.0f} ms in the first tenth, {last:.0f} ms in the last")


@pytest.mark.parametrize("count", [22, pytest.param(500, marks=[heavy, pytest.mark.timeout(900)])])
def test_generations_stay_shallow_and_keep_their_files(keeper, client, count):
    before, pins = support.stored(keeper), support.pool(keeper) / "pins"
    pinned = set(pins.iterdir())
    sandbox, seconds = client.create(), []
    client.run(sandbox, "python3", "-c", DATABASE)
    client.shell(sandbox, "mkdir /tmp/0; mv /usr/share/doc /tmp/0; echo 1 >/tmp/a; ln /tmp/{a,b}")
    docs = client.shell(sandbox, "ls /tmp/0/doc | wc -l")
    for number in range(1, count + 1):
        script = f"mv /tmp/{number - 1} /tmp/{number}; touch /tmp/{number}/{number}; {INSERT}"
        assert client.shell(sandbox, script) == str(number)
        began = time.perf_counter()
        parent, (sandbox,) = sandbox, client.fork(sandbox)
        seconds.append(time.perf_counter() - began)
        client.kill(parent)
    report("fork", seconds)
    assert 1 < depth(client, sandbox) < 20
    wait_until(lambda: support.stored(keeper)[2] < before[2] + 22, "the old layers to go")
    client.pause(sandbox)
    client.resume(sandbox)
    script = f"cd /tmp/{count}; ls doc | wc -l; ls | wc -l; echo 2 >../a; cat ../b; {INSERT}"
    assert client.shell(sandbox, script).split() == [docs, str(count + 1), "2", str(count + 1)]
    client.kill(sandbox)
    wait_until(lambda: support.stored(keeper) == before, "all layers to go")
    wait_until(lambda: set(pins.iterdir()) <= pinned, "all pins to go")


@pytest.mark.parametrize("count", [20, pytest.param(500, marks=[heavy, pytest.mark.timeout(900)])])
def test_snapshots_of_one_sandbox_store_only_changes(keeper, client, count):
    sandbox, secret = client.witness(32)
    client.shell(sandbox, "head -c 8M /dev/urandom >/tmp/large")
    snapshots, seconds = [client.snapshot(sandbox)], []
    used = support.disk_used(keeper)
    for number in range(1, count):
        client.shell(sandbox, f"echo {number} >/tmp/n; touch /tmp/f{number}")
        began = time.perf_counter()
        snapshots.append(client.snapshot(sandbox))
        seconds.append(time.perf_counter() - began)
    report("snapshot", seconds)
    assert (support.disk_used(keeper) - used) / count < 4 * MIB
    client.kill(sandbox)
    for snapshot in snapshots[:5] + snapshots[6:-1]:
        client.delete_snapshot(snapshot)
    for number in 5, count - 1:
        copy = client.create(templateID=snapshots[number])
        assert client.shell(copy, "cat /tmp/n; ls /tmp/f* | wc -l").split() == [str(number)] * 2
        assert client.ask(copy) == secret
        assert depth(client, copy) < 20


@pytest.mark.parametrize(
    ("count", "mib", "crash"),
    [
        (4, 96, False),
        (4, 96, True),
        pytest.param(100, 1024, False, marks=[heavy, pytest.mark.timeout(900)]),
    ],
)
def test_paused_forks_share_disk_and_wake_sharing_memory(keeper, client, count, mib, crash):
    used = support.disk_used(keeper)
    source, secret = client.witness(mib)
    copies = client.fork(source, count)
    client.kill(source)
    if crash:  # The checkpoint that they came from goes with the daemon.
        keeper.stop(signal.SIGKILL)
        keeper.start()
    for copy in copies:
        client.pause(copy)
    on_disk = support.disk_used(keeper) - used
    keeper.restart()
    for copy in copies:
        client.resume(copy)
    in_memory = support.memory_used(keeper)
    print(f"\n{count} forks of {mib} MiB: {on_disk >> 20} MiB of disk, {in_memory >> 20} of memory")
    assert on_disk < (mib + 24 + 4 * count) * MIB
    assert in_memory < (mib + 48 + 8 * count) * MIB
    assert [client.ask(copy) for copy in copies] == [secret] * count
